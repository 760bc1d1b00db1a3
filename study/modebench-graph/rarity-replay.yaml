extends: form-start.yaml
replay_coef: 2
