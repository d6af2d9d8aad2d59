"""Texts with labels and words with tags, for `classify` and `tag`."""
