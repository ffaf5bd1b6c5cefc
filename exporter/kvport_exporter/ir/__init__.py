"""Defines the exporter's graph: immutable nodes on symbolic sizes, any part of which torch can evaluate.

- `sizes.py` and `node.py` say what a shape and a node are. A graph is its output node.
- `ops.py`, `layers.py` and `stateful.py` declare the operators, and `build.py` has shorthands that make them.
- `graph.py` walks and rewrites a graph, `evaluate.py` runs it, `simplify.py` normalizes it and `printing.py` shows it.
- `analysis/` proves things about a graph without running it on sample activations.
"""
