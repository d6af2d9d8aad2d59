"""Scores as ignite metrics: summed counters, reduced once over the ranks."""
