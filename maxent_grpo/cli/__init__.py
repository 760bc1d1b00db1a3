"""One file for each command, and terminal output."""
