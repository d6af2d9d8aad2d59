"""From what was asked to all that a run needs. `sequence.py` has the order."""
