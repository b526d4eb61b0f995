"""Checks that take too long for the test suite. docs/testing.md describes them."""
