# Dr.GRPO on countdown, from a supervised start that leaves little to learn: see study/README.md.
extends: ../countdown/baseline.yaml
model_name_or_path: runs/warm-100
eval_temperature: 0.85
