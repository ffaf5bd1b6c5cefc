"""Finds the settings that a checkpoint stores, and tells those of the model from those of the trainer."""
