"""The command line: the click group, and one file for each command."""
