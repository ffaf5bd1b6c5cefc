"""Text on both sides of the decode loop."""
