"""Finding a data set's files, and reading each format."""
