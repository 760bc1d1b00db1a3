extends: modebench-graph
dataset_name: data/level1/countdown
max_completion_length: 14
num_generations: 32
per_device_train_batch_size: 128
