extends: modebench-countdown
advantage_estimator: grpo
beta: 0.05
