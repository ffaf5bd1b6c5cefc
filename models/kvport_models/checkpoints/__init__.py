"""Files become tensors and plain values. Nothing that a file names is imported or called."""
