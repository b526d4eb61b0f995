"""Checks and small tools that know nothing of buffers."""
