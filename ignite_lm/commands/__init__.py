"""The commands that do not train."""
