"""Turns the token ids of prompts into new token ids. `engine.py` has the decode loop."""
