"""The decode loop, which turns the token ids of prompts into new token ids."""
