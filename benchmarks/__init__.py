"""Benchmarks beside other libraries. From the repository's root, `python -m benchmarks` runs them into the docs."""
