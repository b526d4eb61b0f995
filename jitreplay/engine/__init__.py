"""The reader and the writer at work on a table, and how they are put together."""
