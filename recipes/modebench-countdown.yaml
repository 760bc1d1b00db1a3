# ModeBench's Countdown on two CPU cores. Give the data's folder as --dataset_name: see docs/tasks.md.
# First teach its start the form of an answer: make runs/countdown-form DATA=FOLDER
extends: modebench-graph
model_name_or_path: runs/countdown-form
dataset_name: data/level1/countdown
max_completion_length: 9

# A step is 4 prompts with 32 completions each.
num_generations: 32
per_device_train_batch_size: 128

max_steps: 160
learning_rate: 5e-5
