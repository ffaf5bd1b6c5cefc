"""Quantization of a verified float32 graph: `weights.quantize` is the way in, and docs/quantization.md the method."""
