"""Demonstrations: episodes whose rows are stored under their own keys, with nothing made up."""
