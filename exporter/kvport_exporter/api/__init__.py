"""Offers the exporter's jobs: to export a model, compare a file with its source, and dump quantized weights."""
