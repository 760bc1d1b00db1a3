extends: rarity.yaml
objective: maxent_entropy
maxent_alpha: 0.1
