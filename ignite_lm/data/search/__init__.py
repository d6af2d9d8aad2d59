"""Queries with their passages, pairs with a score, and texts with a class."""
