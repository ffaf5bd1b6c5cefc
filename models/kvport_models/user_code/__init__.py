"""Models whose code is the user's: in their script, named by --model, or alive in their program."""
