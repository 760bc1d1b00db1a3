extends: modebench-countdown
advantage_estimator: grpo
replay_coef: 2
