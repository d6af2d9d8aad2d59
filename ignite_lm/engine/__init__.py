"""The training and evaluation Engines, and what their steps need."""
