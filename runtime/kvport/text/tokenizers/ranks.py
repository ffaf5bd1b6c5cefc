"""Rebuilds a tiktoken encoding from its stored ranks."""

import base64
import re

from kvport.text.tokenizers.base import Tokenizer, checked_text, library_errors
from kvport.text.tokenizers.byte_level import byte_pair_json


class RankTokenizer(Tokenizer):
    """Runs tiktoken on `tokens`, which lists each rank's bytes in base64, with spaces between them."""

    def __init__(self, pattern: str, tokens: str, special: dict[str, int]) -> None:
        import tiktoken

        listed = [base64.b64decode(token, validate=True) for token in tokens.split(" ")]
        self._ranks = {token: rank for rank, token in enumerate(listed) if token}
        if not all(bytes([byte]) in self._ranks for byte in range(256)) or "" in special:
            raise ValueError("a byte has no rank, or a special token no text")  # tiktoken would panic or loop.
        self._pattern, self._special = pattern, special
        self._encoding = tiktoken.Encoding(
            "stored", pat_str=pattern, mergeable_ranks=self._ranks, special_tokens=special
        )
        self._bytes = dict(enumerate(listed)) | {token: text.encode() for text, token in special.items()}
        self.size = self._encoding.n_vocab
        self.special_ids = frozenset(special.values())
        self.whole_tokens = special

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        with library_errors():
            return self._encoding.encode(text, allowed_special="all")

    def _plain(self, text: str) -> list[int]:
        text = checked_text(text)
        with library_errors():  # `encode_ordinary` would panic where this raises.
            return self._encoding.encode(text, disallowed_special=())

    def token_bytes(self, token: int) -> bytes:
        return self._bytes.get(token, b"")

    def tokenizer_json(self) -> str:
        return byte_pair_json(self._ranks, _portable(self._pattern), self._special)


def _portable(pattern: str) -> str:
    """Rewrite a pattern for other regex dialects, which misread tiktoken's possessive quantifiers and its `$`."""
    pattern = re.sub(r"(?<!\\)([+*?]|\d\})\+", r"\1", pattern)
    return re.sub(r"(?<!\\)\$(?=\||\Z)", lambda _: r"(?![\s\S])", pattern)
