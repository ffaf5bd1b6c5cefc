"""Learning a template's way of writing tool calls, by having it write a sample.

    The sample:  name Nzme, arguments {"kzone": "vzone", "kztwo": "vztwo"}
    Rendered:    <call>Nzme({"kzone": "vzone", "kztwo": "vztwo"})</call>
    Learned:     head "<call>", parts [ToolName, FixedText "(", JsonArguments], tail ")</call>"

A second call shows what stands between two. A format is used only if it reads a harder sample back unchanged.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise, product
from typing import Any, NamedTuple

from kvport.text.chat_template import ANSWER, ASKED, ChatTemplate, shared_start
from kvport.text.tools.call_format import CallFormat
from kvport.text.tools.syntax import (
    DECODER,
    CallId,
    CallPart,
    FixedText,
    JsonArguments,
    JsonCall,
    TaggedArguments,
    ToolCall,
    ToolName,
)

_NAME, _SHORT_ID, _LONG_ID = "Nzme", "Idz456789", "call_Idz456789_and_more"
_SIMPLE = {"kzone": "vzone", "kztwo": "vztwo"}
_HARD = {"kzone": 'é "1" {<a>}\n 2', "kztwo": "3", "count": 4, "sure": True, "more": [{"a": "b"}]}
_TYPES = {"kzone": "string", "kztwo": "string", "count": "integer", "sure": "boolean", "more": "array"}
_SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind, "description": key} for key, kind in _TYPES.items()},
    "required": ["kzone"],
}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A sample.", "parameters": _SCHEMA}}]


class Habits(NamedTuple):
    """A template's format, and the form in which it takes earlier calls."""

    format: CallFormat
    text_arguments: bool
    """It wants the arguments as JSON text, and not as a mapping."""
    short_ids: bool
    """It refuses ids that are not of nine letters and digits."""
    needs_tools: bool
    """It writes earlier calls only when it is given tools."""


class _Span(NamedTuple):
    start: int
    end: int
    part: CallPart


@lru_cache(maxsize=8)
def habits_of(template: ChatTemplate) -> Habits | None:
    """None unless the template shows the model its tools, and writes calls in a way that can be read back."""
    if _NAME not in template.sample([ASKED], True, tools=_TOOLS):
        return None
    for text_arguments, short_ids in product((False, True), repeat=2):
        writer = _Writer(template, text_arguments, _SHORT_ID if short_ids else _LONG_ID)
        if found := _learn(writer):
            needs_tools = _NAME not in template.sample([ASKED, writer.message(_SIMPLE)])
            return Habits(found, text_arguments, short_ids, needs_tools)
    return None


class _Writer:
    """Has the template write calls, and cuts off what it writes around every answer."""

    def __init__(self, template: ChatTemplate, text_arguments: bool, call_id: str) -> None:
        self._template, self._text_arguments, self.call_id = template, text_arguments, call_id
        before, _, after = self._sample({"role": "assistant", "content": ANSWER}).partition(ANSWER)
        self._openings, self._closing = (before, template.sample([ASKED], True, tools=_TOOLS)), after.strip()

    def _sample(self, message: dict[str, Any]) -> str:
        return self._template.sample([ASKED, message], tools=_TOOLS)

    def message(self, *arguments: dict[str, Any]) -> dict[str, Any]:
        functions = [
            {"name": _NAME, "arguments": json.dumps(own) if self._text_arguments else own} for own in arguments
        ]
        calls = [{"id": self.call_id, "type": "function", "function": function} for function in functions]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    def write(self, *arguments: dict[str, Any]) -> str:
        text = self._sample(self.message(*arguments))
        openings = [opening for whole in self._openings if (opening := whole.rstrip()) and text.startswith(opening)]
        return text[len(openings[0]) :].strip().removesuffix(self._closing).rstrip() if openings else ""

    def reads_back(self, found: CallFormat, *arguments: dict[str, Any]) -> bool:
        return found.read(self.write(*arguments), {_NAME: _SCHEMA}) == ([ToolCall(_NAME, own) for own in arguments], "")


def _learn(writer: _Writer) -> CallFormat | None:
    one, two = writer.write(_SIMPLE), writer.write(_SIMPLE, _SIMPLE)
    spans = sorted(_spans(one, writer.call_id), key=lambda span: span.start)
    if not spans:
        return None
    parts = [spans[0].part]
    for before, span in pairwise(spans):
        gap = one[before.end : span.start]
        parts += [CallId(gap)] if isinstance(span.part, CallId) else [FixedText(gap), span.part]
    single = CallFormat(one[: spans[0].start], parts, None, one[spans[-1].end :])
    several = replace(single, between=two[spans[-1].end : len(two) - len(one) + spans[0].start])
    if single.trigger is None and not isinstance(parts[0], JsonCall):
        return None
    if writer.reads_back(several, _HARD, _SIMPLE, _SIMPLE):
        return several
    return single if writer.reads_back(single, _HARD) else None


def _spans(text: str, call_id: str) -> list[_Span]:
    """Where the sample's name, arguments and id stand."""
    found = next(_json_spans(text), None) or _tagged_span(text)
    if found is None:
        return []
    outside = text[: found.start] + "\0" * (found.end - found.start) + text[found.end :]
    words: dict[str, CallPart] = {_NAME: ToolName(), call_id: CallId("")}
    return [found, *(_Span(*word.span(), words[word[0]]) for word in re.finditer("|".join(words), outside))]


def _json_spans(text: str) -> Iterator[_Span]:
    """Objects that are the whole call or its arguments, the outermost first."""
    for brace in re.finditer("{", text):
        with suppress(ValueError):
            value, end = DECODER.raw_decode(text, brace.start())
            if value == _SIMPLE:
                yield _Span(brace.start(), end, JsonArguments())
            keys, held = list(value), list(value.values())
            yield _Span(brace.start(), end, JsonCall(keys[held.index(_NAME)], keys[held.index(_SIMPLE)]))


def _tagged_span(text: str) -> _Span | None:
    found = re.search(f"{_NAME}(.*)kzone(.+)vzone(.+)kztwo\\2vztwo(.*)", text, re.DOTALL)
    if not found:
        return None
    before, middle, between, after = found.groups()
    # What stands between two arguments closes one and opens the next. Cut it after a whole tag, if it has one.
    shared = len(shared_start(before[::-1], between[::-1]))
    closing = between[: len(between) - shared]
    if (rest := re.match(r"[^<\s]*>", between[len(closing) :])) and after.startswith(closing + rest[0]):
        closing += rest[0]
    if not (closing.strip() and after.startswith(closing)):
        return None
    opening = between[len(closing) :]
    return _Span(found.end(1) - len(opening), found.start(4) + len(closing), TaggedArguments(opening, middle, closing))
