"""Keeping a chat's markers, such as the end of a turn, apart from a message's text that merely spells one.

    user: "a<end>b"  ->  hidden: "a91..0791..b"  ->  rendered: "<user>a91..0791..b<end>"  ->  [USER, "a<end>b", END]

The digits stand in for the spelling while the template runs. They survive `tojson`, `trim` and changes of case.
"""

import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

_FENCE = str(secrets.randbits(96) + 10**30)
_HIDDEN = re.compile(rf"{_FENCE}(\d{{8}}){_FENCE}")


class Markers:
    def __init__(self, ids: Mapping[str, int]) -> None:
        """`ids` has each marker's spelling."""
        self.ids = frozenset(ids.values())
        self._by_spelling = dict(ids)
        self._spellings = {token: spelling for spelling, token in ids.items()}
        self._lengths = sorted({len(spelling) for spelling in ids}, reverse=True)
        self._initials = re.compile("|".join({re.escape(spelling[0]) for spelling in ids}) or "(?!)")

    def split(self, text: str) -> Iterator[str | int]:
        """The text, with each marker as its id."""
        done = 0
        for initial in self._initials.finditer(text):
            start = initial.start()
            for length in self._lengths if start >= done else ():
                if (token := self._by_spelling.get(text[start : start + length])) is not None:
                    yield from (text[done:start], token)
                    done = start + length
                    break
        yield text[done:]

    def spelling(self, token: int) -> str:
        return self._spellings[token]

    def hide(self, value: Any) -> Any:
        """A message, or any part of one, with no marker's spelling in it."""
        if isinstance(value, str):
            parts = self.split(value)
            return "".join(part if isinstance(part, str) else f"{_FENCE}{part:08}{_FENCE}" for part in parts)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list) else value

    def reveal(self, text: str) -> str:
        return _HIDDEN.sub(lambda found: self._spellings[int(found[1])], text)
