"""Lowers the exporter's graph to ONNX operators, and writes the file. `model.lower` is the entry point."""
