"""The Run: starting it up, fitting it, and finding it again to resume."""
