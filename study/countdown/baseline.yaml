# Dr.GRPO, tuned for countdown. It starts from the model that scripts/warm_start.py writes: see study/README.md.
extends: numbers-dr-grpo
model_name_or_path: runs/warm-20
dataset_name: task:countdown
max_completion_length: 8

beta: 0.15
max_steps: 60
learning_rate: 2e-5
warmup_steps: 6
eval_temperature: 1.0
