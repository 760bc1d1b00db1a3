extends: form-start.yaml
advantage_estimator: grpo
beta: 0.1
