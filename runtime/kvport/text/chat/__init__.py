"""Turns a chat's messages into the text of a prompt, by the model's chat template."""
