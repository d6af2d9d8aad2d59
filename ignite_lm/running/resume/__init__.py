"""What makes two runs the same, and what a run started from."""
