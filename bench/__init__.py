"""Benchmarks. `python -m bench` runs them on the first GPU; docs/benchmarks.md has the method."""
