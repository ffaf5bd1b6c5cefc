"""Gives an argument the type that its schema asks for, where the way that it was written leaves that open."""

import re
from contextlib import suppress
from typing import Any

from kvport.text.constraints.schemas import Schema, allows_kind, alternatives, listed_values, properties_of
from kvport.text.tools.scanner import MismatchError, Scanner

_LEADING_ZERO = re.compile(r"0\d")  # As in a postcode. No number is written so.


class ArgumentTypes:
    """The types that one tool's schema allows for its arguments."""

    def __init__(self, schema: Schema) -> None:
        self._root = schema
        self._objects = alternatives(schema, schema)

    def lists(self, key: str) -> bool:
        """Return whether the schema names this argument."""
        return any(key in properties_of(plain) for plain in self._objects)

    def from_bare_text(self, key: str, text: str) -> Any:
        """Read a value where strings have no quotes. It is that very text, unless it spells an allowed other value."""
        options = self._options(key)
        if any(text in (listed_values(plain) or ()) for plain in options):
            return text
        if _LEADING_ZERO.match(text) and _allows(options, text):
            return text
        with suppress(MismatchError):
            value = whole_value(text)
            if not (isinstance(value, str) or _allows(options, value)) and _allows(options, text):
                return text
            if not isinstance(value, str) or (not _allows(options, text) and _allows(options, value)):
                return value
        return text

    def conformed(self, key: str, value: Any) -> Any:
        """Mend a value that has, or lacks, quotes against its schema: `"2"` for an integer, or `2024` for a string."""
        options = self._options(key)
        if _allows(options, value):
            return value
        with suppress(MismatchError):
            other = whole_value(value) if isinstance(value, str) else str(value) if type(value) is int else value
            if _allows(options, other):
                return other
        return value

    def _options(self, key: str) -> list[Schema]:
        listing = [properties_of(plain)[key] for plain in self._objects if key in properties_of(plain)]
        schemas = listing or [plain.get("additionalProperties") for plain in self._objects]
        return alternatives({"anyOf": schemas}, self._root)


def whole_value(text: str) -> Any:
    """Read a text that is one value, in JSON or as Python writes it."""
    scanner = Scanner(text)
    value = scanner.value()
    scanner.take(r"\s*\Z")
    return value


def _allows(options: list[Schema], value: Any) -> bool:
    return any(allows_kind(plain, value) for plain in options)
