"""`python -m benchmarks` measures fednode beside its peers."""
