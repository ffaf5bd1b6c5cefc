"""Turns text into token ids and back, with the tokenizer that a model file stores (docs/tokenizers.md)."""

from kvport.text.tokenizers.base import StreamDecoder, Tokenizer
from kvport.text.tokenizers.stored import load_tokenizer

__all__ = ["StreamDecoder", "Tokenizer", "load_tokenizer"]
