"""The public data of the benchmarks: where it is from, and how its files are derived."""
