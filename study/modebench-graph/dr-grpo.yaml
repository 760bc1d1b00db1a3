extends: modebench-graph
advantage_estimator: grpo
beta: 0.1
