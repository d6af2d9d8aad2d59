"""Trying a machine: short runs that must agree with each other, and its speed."""
