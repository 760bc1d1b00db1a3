extends: countdown-steps
advantage_estimator: grpo
beta: 0.1
