"""Smaller weights. docs/quantization.md explains the method."""
