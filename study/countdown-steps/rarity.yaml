extends: countdown-steps
replay_coef: 0
