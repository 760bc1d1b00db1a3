"""What counts as a success, and which successes are the same solution."""
