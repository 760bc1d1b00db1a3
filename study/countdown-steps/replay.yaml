extends: dr-grpo.yaml
replay_coef: 2
