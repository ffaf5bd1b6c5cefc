"""Defines the parts of a written tool call. Each has a `read` that moves a scanner past it and fills in the call.

`answer_grammar.py` has their grammar.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvport.text.chat.atoms import squashed
from kvport.text.tools.argument_types import ArgumentTypes, whole_value
from kvport.text.tools.scanner import MismatchError, Scanner, Tools, loosely

KEY = "\0"
"""In the text that closes an argument, this stands for its key."""
CDATA = ("<![CDATA[", "]]>")

_NAME = r"\s*+([\w.\-]++)"
_TAGGED_KEY = r"\s*+([^\s<>\"/][^\n<>\"]{0,200}?)"
_QUOTED_KEY = r"\s*+([\w$@.\-][\w$@.\- ]{0,200}?)"


@dataclass
class ToolCall:
    """A call that a model made."""

    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)


class Reading(NamedTuple):
    """The call that is being read, and what its parts need to know."""

    scanner: Scanner
    call: ToolCall
    tools: Tools
    ending: str
    """A regex for what follows this part."""
    between: str | None
    """The text between two calls."""

    @property
    def types(self) -> ArgumentTypes:
        return ArgumentTypes(self.tools.get(self.call.name, {}))


class FixedText(NamedTuple):
    """Text that is the same in every call."""

    text: str

    def read(self, reading: Reading) -> None:
        reading.scanner.expect(self.text)


class HeaderEnd(NamedTuple):
    """The rest of a message's header, after the tool's name. Models order a header's fields in their own way.

    The template writes  ` to=f<|channel|>work json<|body|>`,  and a model may write  `<|channel|>work to=f <|body|>`.
    """

    channel: str
    rest: str
    body: str

    @property
    def text(self) -> str:
        return self.channel + self.rest + self.body

    def read(self, reading: Reading) -> None:
        reading.scanner.take(rf"[^\n]{{0,100}}?{re.escape(self.body)}")


class ToolName:
    """The tool's name."""

    def read(self, reading: Reading) -> None:
        reading.call.name = reading.scanner.take(_NAME)[1]


class CallId(NamedTuple):
    """An id after its label. Models often leave both out, and the server makes its own."""

    label: str

    def read(self, reading: Reading) -> None:
        with suppress(MismatchError):
            reading.scanner.take(rf"{loosely(self.label)}\s*+[\w\-]++")


class CallNumber:
    """The number of the call within its answer."""

    def read(self, reading: Reading) -> None:
        reading.scanner.take(r"\s*+\d++")


class JsonArguments:
    """All arguments, as one JSON object."""

    def read(self, reading: Reading) -> None:
        _set_arguments(reading, reading.scanner.object())


class JsonCall(NamedTuple):
    """One object that holds the name and the arguments, which a model may write in any order."""

    name_key: str
    arguments_key: str
    other_keys: tuple[str, ...] = ()

    @property
    def arguments_keys(self) -> tuple[str, ...]:
        """The keys under which a model may put the arguments."""
        return (self.arguments_key, "arguments", "parameters")

    def read(self, reading: Reading) -> None:
        found = reading.scanner.object()
        key = next((key for key in self.arguments_keys if key in found), None)
        unknown = found.keys() - {self.name_key, *self.other_keys}
        if not isinstance(found.get(self.name_key), str) or (key is None and unknown):
            raise MismatchError
        reading.call.name, arguments = found[self.name_key], found.get(key or "") or {}
        _set_arguments(reading, whole_value(arguments) if isinstance(arguments, str) else arguments)


def _set_arguments(reading: Reading, arguments: Any) -> None:
    if not isinstance(arguments, dict):
        raise MismatchError
    types = reading.types
    reading.call.arguments = {key: types.conformed(key, value) for key, value in arguments.items()}


@dataclass(frozen=True)
class KeyedArguments:
    """Each string as `opening` KEY `middle` VALUE `closing`, with `separator` between two arguments.

    A string ends at the first `closing` that another argument, or the end of the call, follows. So it may spell one.
    """

    opening: str
    middle: str
    closing: str
    separator: str = ""
    is_sorted: bool = False
    """Whether the template sorts the arguments by their keys."""

    def _find_end(self, scanner: Scanner, mark: str, pattern: str) -> int:
        """Return the first place from here on where `mark` stands and the regex matches."""
        place = scanner.text.find(mark, scanner.position)
        while place >= 0:
            if scanner.peek(pattern, place):
                return place
            place = scanner.text.find(mark, place + 1)
        raise MismatchError


@dataclass(frozen=True)
class TaggedArguments(KeyedArguments):
    """Arguments of any type between tags, as `<p=town>Oslo</p>`. A string has no quotes."""

    typed_tags: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """Where the tag states a value's type: the `opening` and the `middle` for each type but string."""
    has_cdata: bool = False

    def read(self, reading: Reading) -> None:
        scanner, types, arguments = reading.scanner, reading.types, reading.call.arguments
        tags = dict.fromkeys([(self.opening, self.middle), *self.typed_tags.values()])
        start = f"(?:{'|'.join(loosely(opening) + _TAGGED_KEY + loosely(middle) for opening, middle in tags)})"
        following = f"(?:{loosely(self.separator)}{start}|{reading.ending})"
        texts: list[str] = []
        while not scanner.peek(reading.ending):
            found = scanner.take(loosely(self.separator if texts else "") + start)
            key = _key_in(found)
            texts.append(text := self._text(scanner, key, following))
            value = text if self.typed_tags else types.from_bare_text(key, text)
            if found[1] is None:  # The tag says that it is no string.
                with suppress(MismatchError):
                    value = whole_value(text)
            arguments[key] = types.conformed(key, value)
        for text in texts:  # Where the model forgot a closing tag, a value would hold the next argument or call.
            keys = [_key_in(found) for found in re.finditer(start, " ".join(text.split()))]
            has_call = reading.between and squashed(reading.between) in squashed(text)
            if any(types.lists(key) and key not in arguments for key in keys) or (has_call and keys):
                raise MismatchError

    def _text(self, scanner: Scanner, key: str, following: str) -> str:
        closing = self.closing.replace(KEY, key)
        mark = closing.split()[0]
        end = self._find_end(scanner, mark, loosely(closing) + following)
        text = scanner.text[scanner.position : end]
        scanner.position = end
        scanner.expect(closing)
        text = text.removeprefix(self.middle[len(self.middle.rstrip()) :]).removesuffix(closing.partition(mark)[0])
        if self.has_cdata and text.startswith(CDATA[0]) and text.endswith(CDATA[1]):
            return text[len(CDATA[0]) : -len(CDATA[1])].replace(f"]]{CDATA[1]}{CDATA[0]}>", CDATA[1])
        return text


def _key_in(found: re.Match[str]) -> str:
    return next(filter(None, found.groups())).rstrip()


@dataclass(frozen=True)
class QuotedArguments(KeyedArguments):
    """Arguments as in `town="Oslo", days=2`. `closing` is the quote on both sides of a string, and may be empty."""

    has_escapes: bool = False
    suffix: str = ""
    """What follows each value, of any type."""

    @property
    def own_quote(self) -> str:
        """The template's own mark around strings, or nothing if it uses Python's quotes."""
        return "" if self.closing in ("'", '"') else self.closing

    def read(self, reading: Reading) -> None:
        scanner, types, arguments = reading.scanner, reading.types, reading.call.arguments
        start = f"{loosely(self.opening)}{_QUOTED_KEY}{loosely(self.middle)}"
        separator = loosely(self.separator)
        following = f"{loosely(self.suffix)}(?:{separator}{start}|(?:{separator})?{reading.ending})"
        scanner.quote = self.own_quote
        while not scanner.peek(reading.ending):
            key = scanner.take(start)[1].rstrip()
            value = self._quoted(scanner, following) if self.closing else self._bare(scanner, following, key, types)
            arguments[key] = types.conformed(key, value)
            scanner.expect(self.suffix)
            scanner.skip(self.separator)

    def _quoted(self, scanner: Scanner, following: str) -> Any:
        if self.has_escapes or not scanner.skip(self.closing):
            return scanner.value()
        start, end = scanner.position, self._find_end(scanner, self.closing, re.escape(self.closing) + following)
        scanner.position = end + len(self.closing)
        return scanner.text[start:end]

    def _bare(self, scanner: Scanner, following: str, key: str, types: ArgumentTypes) -> Any:
        """Read a value where the template quotes no string. Its models were shown Python, and mostly do."""
        start = scanner.position
        with suppress(MismatchError):
            value = scanner.value()
            if scanner.peek(following):
                return (
                    value
                    if isinstance(value, str)
                    else types.from_bare_text(key, scanner.text[start : scanner.position])
                )
        scanner.position = start
        return types.from_bare_text(key, scanner.take(rf"(?s)(.*?)(?=\S)(?={following})")[1])


CallPart = (
    FixedText
    | HeaderEnd
    | ToolName
    | CallId
    | CallNumber
    | JsonArguments
    | JsonCall
    | TaggedArguments
    | QuotedArguments
)
