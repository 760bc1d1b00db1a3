extends: modebench-graph
replay_coef: 2
