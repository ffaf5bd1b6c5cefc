"""The exporter's graph: a few primitives on symbolic sizes, any part of which torch can evaluate."""
