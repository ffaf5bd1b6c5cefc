"""Answers a traced model that reads a tensor's values into Python."""
