"""Handles tool calls, in whatever way a model's chat template writes them (docs/tools.md)."""
