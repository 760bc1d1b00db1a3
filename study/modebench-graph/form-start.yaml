# The model itself is right once in 500 samples, and most methods collapse from there. So the other arms extend this one.
extends: modebench-graph
model_name_or_path: runs/graph-form
