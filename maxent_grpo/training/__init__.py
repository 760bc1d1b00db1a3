"""The collaborators of a step. `step.py` has its order, and none of them knows TRL's trainer."""
