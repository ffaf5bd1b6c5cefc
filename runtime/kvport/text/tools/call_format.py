"""One model's way of writing the tool calls of a turn."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from kvport.text.chat_template import shared_start
from kvport.text.grammars import Schema, json_rule, require_usable
from kvport.text.markers import Markers
from kvport.text.tools.syntax import CallPart, JsonCall, MismatchError, Scanner, TaggedArguments, ToolCall, Tools

_SHORTEST_TRIGGER = 3
_TAG = re.compile(r"\s*(<[^<>\s]+>)?")
_SEPARATORS = re.compile(r"[\s,;]*")
_ANY_TEXT = r"/(.|\n)*/"


@dataclass(frozen=True)
class CallFormat:
    """`head` call `between` call ... `tail`, where a call is `parts`."""

    head: str
    parts: Sequence[CallPart]
    between: str | None
    """None where the template takes one call in a turn."""
    tail: str

    @property
    def trigger(self) -> str | None:
        """What calls begin with. None for bare JSON, which is a call only where it begins the answer."""
        found = re.match(r"\s*([^\s>\]]+[>\]]?)", self.head)
        return found[1] if found and len(found[1]) >= _SHORTEST_TRIGGER else None

    def read(self, text: str, tools: Tools) -> tuple[list[ToolCall], str]:
        """The calls, and the text that is no part of one."""
        scanner, calls, rest = Scanner(text, tools), [], []
        if self.trigger is None:
            scanner.take(_TAG)  # Llama 3 may begin with <|python_tag|>, which its template does not write.
            while found := self._read_group(scanner):
                calls += found
                scanner.take(_SEPARATORS)
            return calls, text[scanner.position if calls else 0 :]
        while (start := text.find(self.trigger, scanner.position)) >= 0:
            rest.append(text[scanner.position : start])
            scanner.position = start
            if not (found := self._read_group(scanner)):
                break
            calls += found
        return calls, "".join(rest) + text[scanner.position :]

    def _read_group(self, scanner: Scanner) -> list[ToolCall]:
        calls: list[ToolCall] = []
        opening: str | None = self.head
        while opening is not None and (call := self._read_call(scanner, opening)):
            calls.append(call)
            opening = self.between
        if calls:
            with suppress(MismatchError):
                scanner.expect(self.tail)
            if "".join(self.tail.split()).startswith("".join(scanner.text[scanner.position :][:200].split())):
                scanner.position = len(scanner.text)  # The tail ends in an end token, or was cut short.
        return calls

    def _read_call(self, scanner: Scanner, opening: str) -> ToolCall | None:
        call, start = ToolCall(), scanner.position
        with suppress(MismatchError):
            scanner.expect(opening)
            for part in self.parts:
                part.read(scanner, call)
            if isinstance(self.parts[-1], TaggedArguments):  # Only what follows shows that none was cut off.
                replace(scanner).expect(shared_start(self.tail, self.between or self.tail))
            if self.trigger or call.name in scanner.tools:
                return call
        scanner.position = start
        return None

    def grammar(
        self, tools: Tools, markers: Markers, end_ids: Collection[int], *, several: bool, or_else: Schema | None = None
    ) -> str:
        """A grammar of calls to these tools, or else of JSON that fits `or_else`."""
        for name, schema in tools.items():
            require_usable(schema, f"schema of the tool {name}")
        rules = _LarkRules(markers, end_ids)
        calls = [" ".join(part.rule(rules, name, schema) for part in self.parts) for name, schema in tools.items()]
        more = f"({rules.literal(self.between)} call)*" if several and self.between is not None else ""
        start = f"{rules.literal(self.head)} call {more} {rules.literal(self.tail)}"
        if or_else is not None:
            require_usable(or_else, "JSON schema")
            start += f" | {rules.named(json_rule(or_else))}"
        return "\n".join([f"start: {start}", f"call: {' | '.join(calls)}", *rules.lines])


PLAIN = CallFormat("", [JsonCall("name", "arguments")], "\n", "")
"""For a template that has no way of its own."""


class _LarkRules:
    def __init__(self, markers: Markers, end_ids: Collection[int]) -> None:
        self._markers, self._end_ids = markers, end_ids
        self.lines: list[str] = []

    def literal(self, text: str) -> str:
        parts = [part for part in self._markers.split(text) if part != "" and part not in self._end_ids]
        return " ".join(json.dumps(part) if isinstance(part, str) else f"<[{part}]>" for part in parts)

    def named(self, rule: str, attribute: str = "") -> str:
        name = f"part{len(self.lines)}"
        self.lines.append(f"{name}{attribute}: {rule}")
        return name

    def text_until(self, closing: str) -> str:
        if any(isinstance(part, int) for part in self._markers.split(closing)):
            return f"{_ANY_TEXT} {self.literal(closing.lstrip())}"
        end = closing.split()[0]  # Where reading stops.
        return f"{self.named(_ANY_TEXT, f'[suffix={json.dumps(end)}]')} {self.literal(closing.partition(end)[2])}"
