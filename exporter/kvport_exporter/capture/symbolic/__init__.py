"""Provides the tensors and sizes that a model is traced on, and records what its code does with them."""
