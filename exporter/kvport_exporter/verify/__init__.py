"""Compares a written file with the original model.

`inputs` chooses tokens and lengths from the graph, `trials` runs the file on them, and `parity` judges the results.
`samples` makes text, and `quality` measures the file on it.
"""
