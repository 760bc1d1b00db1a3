"""The one place where a model's text is executed: `bubblewrap.py` starts a sandbox, and `inside/` runs in it."""
