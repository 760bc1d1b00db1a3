# ModeBench's Countdown on two CPU cores. It starts from a model that knows only the form of an answer:
#   python scripts/warm_start.py modebench-countdown --dataset_name FOLDER ...    (see docs/exploration.md)
extends: modebench-graph
model_name_or_path: runs/countdown-form
dataset_name: data/level1/countdown
max_completion_length: 9

# A step is 4 prompts with 32 completions each.
num_generations: 32
per_device_train_batch_size: 128

max_steps: 160
learning_rate: 5e-5
