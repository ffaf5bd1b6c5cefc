"""Loads a file into ONNX Runtime and runs it. No other package imports ONNX Runtime."""
