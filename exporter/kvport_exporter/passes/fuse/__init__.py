"""Replacing runs of primitives by single operators. Each is recognised by what it computes, not by its spelling."""
