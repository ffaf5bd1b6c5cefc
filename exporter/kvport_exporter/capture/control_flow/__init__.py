"""Builds one graph from runs that took different branches, or different numbers of loop iterations."""
