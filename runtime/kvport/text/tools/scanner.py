"""Scans a model's text for fixed text, and for values in JSON, Python's notation or a template's own."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from kvport.text.chat.atoms import squashed
from kvport.text.constraints.schemas import Schema

Tools = Mapping[str, Schema]
"""Each tool's name, and the schema of its arguments."""

MAX_NESTING = 100

_SPACE = re.compile(r"\s*+")
_NUMBER = re.compile(r"-?\d++(\.\d++)?([eE][+-]?\d++)?", re.ASCII)
_WORD = re.compile(r"[Tt]rue|[Ff]alse|null|None")
_BARE_KEY = re.compile(r"([^\s:,{}\[\]][^\n:,{}\[\]]*+)")
_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_STRINGS = {quote: re.compile(rf"{quote}((?:[^{quote}\\]++|\\.)*+){quote}", re.DOTALL) for quote in "\"'"}
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})++|\\x[0-9a-fA-F]{2}|\\U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|\\.", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "/": "/", "\\": "\\", '"': '"', "'": "'"}


class MismatchError(ValueError):
    """The text is not what was to be read."""


def loosely(literal: str) -> str:
    """Return a regex for the text with any whitespace before and within it."""
    return "".join(rf"\s*+{re.escape(character)}" for character in squashed(literal))


_compiled = lru_cache(maxsize=1024)(re.compile)


@dataclass
class Scanner:
    """A position in a text. A method that does not find what it is to read raises `MismatchError`."""

    text: str
    position: int = 0
    quote: str = ""
    """A template's own mark on both sides of a string, within which nothing is escaped."""

    def peek(self, pattern: str, offset: int | None = None) -> re.Match[str] | None:
        """Match a regex here, or at `offset`, without moving."""
        return _compiled(pattern).match(self.text, self.position if offset is None else offset)

    def take(self, pattern: str | re.Pattern[str]) -> re.Match[str]:
        """Move past a match of the regex, and return it."""
        if not (found := _compiled(pattern).match(self.text, self.position)):
            raise MismatchError
        self.position = found.end()
        return found

    def expect(self, literal: str) -> None:
        """Move past the text, whatever whitespace is in it."""
        self.take(loosely(literal))

    def skip(self, literal: str) -> bool:
        """Move past the text if it comes next, and return whether it did."""
        with suppress(MismatchError):
            self.expect(literal)
            return True
        return False

    def object(self) -> dict[str, Any]:
        """Read a value that must be an object."""
        if not isinstance(value := self.value(), dict):
            raise MismatchError
        return value

    def value(self, depth: int = 0) -> Any:
        """Read one value of any type."""
        if depth > MAX_NESTING:
            raise MismatchError
        self.take(_SPACE)
        if (text := self._string()) is not None:
            return text
        if self.skip("{"):
            return dict(self._items("}", lambda: (self._key(), self.value(depth + 1))))
        for opening, closing in ("[]", "()"):
            if self.skip(opening):
                return self._items(closing, lambda: self.value(depth + 1))
        try:
            if found := _NUMBER.match(self.text, self.position):
                self.position = found.end()
                return float(found[0]) if found[1] or found[2] else int(found[0])
            return _WORDS[self.take(_WORD)[0]]
        except ValueError:
            raise MismatchError from None

    def _items(self, closing: str, read: Callable[[], Any]) -> list[Any]:
        items = []
        while not self.skip(closing):
            items.append(read())
            if not self.skip(","):
                self.expect(closing)
                break
        return items

    def _key(self) -> str:
        self.take(_SPACE)
        key = self._string()
        key = self.take(_BARE_KEY)[1].rstrip() if key is None else key
        self.expect(":")
        return key

    def _string(self) -> str | None:
        if self.quote and self.text.startswith(self.quote, self.position):
            start = self.position + len(self.quote)
            if (end := self.text.find(self.quote, start)) < 0:
                raise MismatchError
            self.position = end + len(self.quote)
            return self.text[start:end]
        pattern = _STRINGS.get(self.text[self.position : self.position + 1])
        return _ESCAPE.sub(_unescaped, self.take(pattern)[1]) if pattern else None


def _unescaped(found: re.Match[str]) -> str:
    """Return what an escape stands for. An unknown one, such as a regex's `\\d`, stays as it was written."""
    escape = found[0]
    if len(escape) == 2:
        return _ESCAPED.get(escape[1], escape)
    return str(json.loads(f'"{escape}"')) if escape[1] == "u" else chr(int(escape[2:], 16))
