"""Implements the tokenizer that has one token for each byte of UTF-8."""

from kvport.text.tokenizers.base import Tokenizer
from kvport.text.tokenizers.byte_level import byte_pair_json


class ByteTokenizer(Tokenizer):
    """Takes the bytes of a text as its ids."""

    size = 256

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(text.encode())

    def token_bytes(self, token: int) -> bytes:
        return bytes([token]) if 0 <= token < 256 else b""

    def tokenizer_json(self) -> str:
        return byte_pair_json({bytes([byte]): byte for byte in range(256)}, None, {})
