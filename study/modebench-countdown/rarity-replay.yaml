extends: modebench-countdown
replay_coef: 2
