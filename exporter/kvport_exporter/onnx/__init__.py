"""From the exporter's graph to an ONNX file."""
