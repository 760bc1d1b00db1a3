# A KL penalty to a model that is right once in 500 samples would hold this arm back, so it gets a supervised start.
extends: modebench-graph
model_name_or_path: runs/graph-form
advantage_estimator: grpo
beta: 0.1
