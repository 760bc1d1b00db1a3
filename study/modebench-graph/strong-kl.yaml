extends: dr-grpo.yaml
beta: 0.15
