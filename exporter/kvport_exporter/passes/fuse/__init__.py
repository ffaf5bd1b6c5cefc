"""Replaces runs of primitive ops by fused operators. Each is recognised by what it computes, not by its spelling."""
