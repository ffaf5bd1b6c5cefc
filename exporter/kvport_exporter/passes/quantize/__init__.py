"""Quantizes a verified float32 graph. `weights.quantize` is the entry point, and docs/quantization.md the method."""
