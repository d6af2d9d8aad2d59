"""A run from its options to its end, and opening the model that it leaves."""
