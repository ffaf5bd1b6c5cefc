"""Reads settings, variables and the context length from the user's code, and checks them against the checkpoint."""
