"""Chats: from messages to the text of a prompt, by the model's chat template."""
