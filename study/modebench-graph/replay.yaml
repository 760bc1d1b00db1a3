extends: form-start.yaml
advantage_estimator: grpo
replay_coef: 2
