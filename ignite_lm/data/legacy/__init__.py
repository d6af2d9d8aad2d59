"""The first release's rules for finding and reading data, which runs that started under them keep.

Nothing here may change what it gives: a resumed run must go on with the examples that it had.
"""
