"""Load a file into ONNX Runtime and run it. No other package imports ONNX Runtime."""
