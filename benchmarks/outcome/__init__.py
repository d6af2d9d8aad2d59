"""The parts of outcomes.py: its cells of data, the other methods, and the scoring of their answers."""
