"""What is checked before any weights load."""
