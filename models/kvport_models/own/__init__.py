"""Models whose code is the user's: named by --model, or alive in their program."""
