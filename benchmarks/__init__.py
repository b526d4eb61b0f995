"""Benchmarks beside other libraries. Run one from the repository's root, as in `python -m benchmarks.core`."""
