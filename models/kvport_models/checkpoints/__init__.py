"""Reads checkpoint files into tensors and plain values. Nothing that a file names is imported or called.

`discovery` finds the file, `formats` reads it, `state_dicts` picks the weights from what it holds, and `checkpoint`
holds the result.
"""
