"""The Run: building it and fitting it."""
