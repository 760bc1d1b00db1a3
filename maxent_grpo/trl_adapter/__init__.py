"""The subclass of `trl.GRPOTrainer`, and every private name, swap and patch of TRL."""
