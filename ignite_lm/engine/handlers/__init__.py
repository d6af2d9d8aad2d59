"""Everything outside the step, one concern a file. `order.py` says when each one runs."""
