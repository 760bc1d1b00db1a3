# For a GPU: ModeBench's Countdown, as modebench-graph-gpu.
extends: modebench-graph-gpu
dataset_name: data/level1/countdown
