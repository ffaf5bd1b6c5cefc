"""Prints, draws and saves the commands' results."""
