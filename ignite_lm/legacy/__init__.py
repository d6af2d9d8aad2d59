"""All that is kept for earlier releases: their commands, and the runs that started under them.

Nothing here may change what it gives, since a resumed run must go on with the examples that it had.
"""
