"""The other side of each row. These are tools of the benchmarks, and never dependencies."""
