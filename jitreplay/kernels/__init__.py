"""Compiled loops over typed arrays. Numba is imported nowhere else.

A kernel trusts its arguments: its caller has checked them, so it has one signature and raises nothing.
"""
