extends: rarity.yaml
advantage_estimator: grpo
beta: 0.04
