"""A file against the original."""
