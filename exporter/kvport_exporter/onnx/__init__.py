"""Lower the exporter's graph to ONNX operators, and write the file. `model.lower` is the way in."""
