"""The state that sequences carry from pass to pass."""
