"""Loads a checkpoint's weights into a module, and checks that they fit it."""
