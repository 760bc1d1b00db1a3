extends: modebench-graph
advantage_estimator: grpo
replay_coef: 2
