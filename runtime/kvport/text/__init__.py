"""Handles the text on both sides of the decode loop.

A prompt becomes token ids in `prompts.py`, with `tokenizers/`, `chat/` and `tools/`. `running.py` starts its
generations, with any of the `constraints/`. `generation.py` turns new tokens into events, and `answer.py` splits
their text.
"""
