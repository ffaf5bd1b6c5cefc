"""The jobs that the exporter offers: export a model, compare a file with its source, and dump quantized weights."""
