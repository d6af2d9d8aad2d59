"""Generating text: the settings, our own loop, the choice of each token, and JSON schemas."""
