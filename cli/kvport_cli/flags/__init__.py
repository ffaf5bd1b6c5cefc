"""Holds the flags that several commands share."""
