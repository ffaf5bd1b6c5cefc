"""Runs a tokenizer.json with the `tokenizers` library."""

import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

import tokenizers

from kvport.text.tokenizers.base import Tokenizer, checked_text, library_errors
from kvport.text.tokenizers.byte_level import spell, unspell

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_ANCHORS = ("\n", ".", "0", "a")  # Any text will do that the tokenizer keeps, and does not join to what follows.


class HuggingFaceTokenizer(Tokenizer):
    """Wraps the library's tokenizer. `silent_ids` decode to nothing."""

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
        self.whole_tokens = {added.content: token for token, added in self._added.items() if added.content}
        self._aliased: dict[frozenset[int], _Aliased] = {}
        self._byte_level = self._join(spell("é".encode())) == "é"
        self._byte_fallback = self._join("<0xC3>", "<0xA9>") == "é"

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        return int(max(self._tokenizer.get_vocab().values(), default=-1)) + 1

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return _ids(self._tokenizer, text, add_special_tokens)

    @cached_property
    def prefix_ids(self) -> list[int]:
        added = self.encode("")
        if not added:
            return []
        encoding = self._tokenizer.encode(self._name(added[0]) if added[0] in self._added else "a 0")
        return added[: len(list(takewhile(lambda origin: origin is None, encoding.sequence_ids)))]

    def encode_continuation(self, text: str) -> list[int]:
        """Encode the text, behind an anchor that is then cut off if alone it would gain or lose a space."""
        spaces = len(text) - len(text.lstrip(" "))
        for anchor in ("", *_ANCHORS):
            known, ids = self._plain(anchor), self._plain(anchor + text)
            start = b"".join(map(self.token_bytes, ids[len(known) :][: spaces + 1]))
            if ids[: len(known)] == known and min(spaces, 1) <= len(start) - len(start.lstrip(b" ")) <= spaces:
                return ids[len(known) :]
        return self._plain(text)

    def encode_parts(self, parts: Sequence[str | int], markers: frozenset[int]) -> list[int]:
        if markers not in self._aliased:
            self._aliased[markers] = _Aliased(self._text, {token: self._added[token] for token in markers})
        return self._aliased[markers].encode(parts)

    def token_bytes(self, token: int) -> bytes:
        name = None if token in self._silent else self._name(token)
        if not name:
            return b""
        return self._raw_bytes(token, name) or self._added_text("a", name).encode()

    def bytes_after(self, previous: int | None, token: int) -> bytes:
        """Decode the pair: a decoder looks at one neighbour at most, to put a space between them or drop one."""
        name = self._name(token) or ""
        raw = self._raw_bytes(token, name)
        if previous is not None:
            return raw or self._added_text(self._name(previous) or "", name).encode()
        return raw if raw and not raw.isascii() else self._join(name).encode()

    def _raw_bytes(self, token: int, name: str) -> bytes | None:
        """Return the bytes of a token that spells bytes. The decoder cannot, as they need not be whole characters."""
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


class _Aliased:
    """A copy of a tokenizer that knows its markers by secret names, and reads their usual spellings as text.

    The whole text still goes through it at once, so the spaces around a marker come out as they do in the original.
    """

    def __init__(self, text: str, markers: dict[int, tokenizers.AddedToken]) -> None:
        self._tokenizer = tokenizer = tokenizers.Tokenizer.from_str(text)
        secret = secrets.token_hex(12)
        self._spellings = {token: added.content for token, added in markers.items()}
        self._aliases = {token: f"<{secret}:{token}>" for token in markers}
        tokenizer.add_special_tokens([added.content for added in markers.values() if not added.special])
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens(
            [
                tokenizers.AddedToken(self._aliases[token], lstrip=added.lstrip, rstrip=added.rstrip, normalized=False)
                for token, added in markers.items()
            ]
        )
        self._meanings = {tokenizer.token_to_id(alias): token for token, alias in self._aliases.items()}

    def encode(self, parts: Sequence[str | int]) -> list[int]:
        """Encode texts and marker ids as one text."""
        text = checked_text("".join(part if isinstance(part, str) else self._aliases[part] for part in parts))
        found = _ids(self._tokenizer, text, False)
        # A vocabulary may hold a marker as an ordinary piece too. The unknown token is the one that no text spelt.
        normalizer = self._tokenizer.normalizer
        seen = normalizer.normalize_str(text) if normalizer else text
        meanings = {alias: [token] for alias, token in self._meanings.items()} | {
            token: self._letter_by_letter(self._spellings[token])
            for token in self._spellings.keys() & found
            if self._spellings[token] in seen
        }
        return [own for token in found for own in meanings.get(token, (token,))]

    def _letter_by_letter(self, spelling: str) -> list[int]:
        return [piece.id for character in spelling for piece in self._tokenizer.model.tokenize(character)]


def _ids(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    with library_errors():
        # Only the batch call lets other threads run meanwhile.
        return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
