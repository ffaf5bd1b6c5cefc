"""Reads the tool calls of an answer, in one model's format."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from kvport.text.chat.atoms import atoms, first_atom, squashed, starts_with_tag
from kvport.text.constraints.unique_items import without_repeats
from kvport.text.tools.scanner import MismatchError, Scanner, Tools, loosely
from kvport.text.tools.syntax import CallId, CallPart, FixedText, HeaderEnd, JsonCall, Reading, ToolCall, ToolName

_SHORTEST_TRIGGER = 3
_MAX_FAILURES = 16  # Each may read to the end of the text.
_LONGEST_OPENING = 400
_ANY_TAG = r"\s*+(?:<[^<>\s]{1,40}+>)?"


@dataclass(frozen=True)
class CallFormat:
    """How the calls of one answer are written: `head` call `between` call ... `tail`, where a call is `parts`."""

    head: str
    parts: Sequence[CallPart]
    between: str | None
    """None where the template takes one call in a turn."""
    tail: str
    after_text: str = ""
    """What stands between an answer's text and `head`."""
    is_in_header: bool = False
    """Whether `head` is a word in a message's header, which any text may hold too."""

    @cached_property
    def header(self) -> HeaderEnd | None:
        """The end of the header, where a call is a message that names its tool there."""
        return next((part for part in self.parts if isinstance(part, HeaderEnd)), None)

    @cached_property
    def is_bare(self) -> bool:
        """Whether calls have no mark of their own, and so count only at the start of a message."""
        return self.is_in_header or _mark(self.head) is None

    @cached_property
    def trigger(self) -> str | None:
        """The mark in an answer's text from which on calls may follow."""
        return _mark(self.after_text if self.is_bare else self.head)

    def opening_of(self, name: str) -> str:
        """Return how a call of this tool begins, as far as that is fixed."""
        text = self.head
        for part in self.parts:
            if not isinstance(part, ToolName | FixedText):
                return text + ("{" if isinstance(part, JsonCall) else "")
            text += name if isinstance(part, ToolName) else part.text
        return text

    def opens(self, text: str, tools: Tools) -> bool | None:
        """Return whether a message that begins with `text` is a bare call. None while more text is needed to tell."""
        if self.header:
            header, body, _ = text[:_LONGEST_OPENING].partition(self.header.body)
            if squashed(header).startswith(squashed(self.head)):
                return True
            if header.startswith(first_atom(self.header.channel)):
                return self.head.strip() in header or (False if body or len(text) > _LONGEST_OPENING else None)
        start = squashed(text[:_LONGEST_OPENING])
        if isinstance(self.parts[0], JsonCall):  # Llama 3 may begin with a tag that its template does not write.
            start = re.sub(r"^<[^<>]{0,40}(>|$)", "", start)
        openings = {squashed(self.head if self.header else self.opening_of(name)) for name in tools}
        if any(start.startswith(opening) for opening in openings):
            return True
        return None if len(text) <= _LONGEST_OPENING and any(one.startswith(start) for one in openings) else False

    def read(self, text: str, tools: Tools) -> list[ToolCall | str]:
        """Split text that begins like a call into the calls and the text that is no part of one."""
        scanner = Scanner(text)
        pieces: list[ToolCall | str] = []
        done = failures = 0
        while failures < _MAX_FAILURES:
            start = scanner.position
            if calls := self._read_group(scanner, tools):
                pieces += [text[done:start], *calls]
                done = scanner.position
                start = scanner.take(r"[\s,;]*+").end()
                if self.is_bare and self.opens(text[start : start + _LONGEST_OPENING], tools):
                    done = start
                    continue
                scanner.position = done
            else:
                failures, scanner.position = failures + 1, start + 1
            if self.trigger is None or (found := text.find(self.trigger, scanner.position)) < 0:
                break
            scanner.position = found
        return [piece for piece in (*pieces, text[done:]) if piece]

    def _read_group(self, scanner: Scanner, tools: Tools) -> list[ToolCall]:
        """Read the calls that follow each other from here on, and their tail."""
        scanner.skip(self.after_text)
        if self.header:
            scanner.take(rf"(?:{loosely(first_atom(self.header.channel))}\w++)?")
        elif self.is_bare and isinstance(self.parts[0], JsonCall):
            scanner.take(_ANY_TAG)
        calls: list[ToolCall] = []
        opening: str | None = self.head
        while opening is not None and (call := self._read_call(scanner, opening, tools)):
            calls.append(call)
            opening = self.between
        if calls:
            self._skip_tail(scanner)
        return calls

    def _skip_tail(self, scanner: Scanner) -> None:
        """Move past as much of the tail as there is. It may end in an end token, or be cut short."""
        for atom in atoms(self.tail):
            if not scanner.skip(atom):
                if atom.startswith(scanner.text[scanner.position : scanner.position + len(atom)]):
                    scanner.position = len(scanner.text)
                return

    def _read_call(self, scanner: Scanner, opening: str, tools: Tools) -> ToolCall | None:
        call, start = ToolCall(), scanner.position
        with suppress(MismatchError):
            scanner.expect(opening)
            for part, ending in zip(self.parts, self._endings, strict=True):
                part.read(Reading(scanner, call, tools, ending, self.between))
            _require_json(call)
            call.arguments = without_repeats(call.arguments, tools.get(call.name, {}))
            if call.name in tools or self.header or not self.is_bare:
                return call
        scanner.position = start
        return None

    @cached_property
    def _endings(self) -> list[str]:
        """For each part, a regex for what follows it. Only that shows that no argument was cut off."""
        ends = [loosely(text) for text in (self.between, self.tail) if text and text.strip()]
        tail = atoms(self.tail.strip())
        first = next((n for n, atom in enumerate(tail) if atom[-1] in ">)]}"), len(tail) - 1)
        cuts = [loosely("".join(tail[:count])) for count in range(first + 1, len(tail) + 1)]
        last = "|".join([*ends, rf"(?:{'|'.join(cuts)})\s*+\Z"])
        texts = [
            part.text if isinstance(part, FixedText) else part.label if isinstance(part, CallId) else ""
            for part in self.parts[1:]
        ]
        return [loosely(text) or f"(?:{last})" for text in (*texts, "")]


PLAIN = CallFormat("", [JsonCall("name", "arguments")], "\n", "")
"""The format for a template that has none of its own: one line of JSON for each call."""


def _mark(text: str) -> str | None:
    """Return the first tag or line of the text, unless it is so short or so like JSON that any answer may hold it."""
    mark = first_atom(text) if starts_with_tag(text) else text.strip().partition("\n")[0].strip()
    return mark if len(mark.lstrip('[{"')) >= _SHORTEST_TRIGGER and "{" not in mark[:2] else None


def _require_json(call: ToolCall) -> None:
    """Refuse what no client could read: a number too large for a float, or half of a character."""
    try:
        json.dumps([call.name, call.arguments], allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        raise MismatchError from None
