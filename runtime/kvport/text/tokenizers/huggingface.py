"""A tokenizer.json, run by the `tokenizers` library."""

import re
from functools import cached_property

import tokenizers

from kvport.errors import KvportError
from kvport.text.tokenizers.base import Tokenizer
from kvport.text.tokenizers.byte_level import spell, unspell

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, text: str, silent_ids: list[int]) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises the base class.
            raise ValueError(str(error)) from error
        self._text = text
        self._decoder = self._tokenizer.decoder
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._silent = frozenset(silent_ids)
        self.special_ids = self._silent | {token for token, added in self._added.items() if added.special}
        self._byte_level = self._join(spell("é".encode())) == "é"
        self._byte_fallback = self._join("<0xC3>", "<0xA9>") == "é"

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        return int(max(self._tokenizer.get_vocab().values(), default=-1)) + 1

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            # Only the batch call lets other threads run meanwhile.
            return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        except Exception as error:
            raise KvportError(f"The model's tokenizer cannot encode this text ({error}). Reword it.") from error

    def token_bytes(self, token: int) -> bytes:
        name = None if token in self._silent else self._name(token)
        if not name:
            return b""
        return self._raw_bytes(token, name) or self._added_text("a", name).encode()

    def bytes_after(self, previous: int | None, token: int) -> bytes:
        """A decoder treats a token by its neighbour at most: it may put a space between them, or drop the first."""
        name = self._name(token) or ""
        raw = self._raw_bytes(token, name)
        if previous is not None:
            return raw or self._added_text(self._name(previous) or "", name).encode()
        return raw if raw and not raw.isascii() else self._join(name).encode()

    def _raw_bytes(self, token: int, name: str) -> bytes | None:
        """The bytes of a token that spells bytes. The decoder cannot give them, as they need not be whole text."""
        if self._byte_level:
            return name.encode() if token in self._added else unspell(name)
        if self._byte_fallback and (match := BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(match[1])
        return None

    def _added_text(self, before: str, name: str) -> str:
        return self._join(before, name)[len(self._join(before)) :]

    def _join(self, *names: str) -> str:
        return str(self._decoder.decode(list(names))) if self._decoder else " ".join(names)

    def _name(self, token: int) -> str | None:
        return self._tokenizer.id_to_token(token) if 0 <= token < 1 << 32 else None

    def tokenizer_json(self) -> str:
        return self._text
