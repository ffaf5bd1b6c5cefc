"""Learns a template's way of writing tool calls, by having it write samples.

    The sample:  name Nzme, arguments {"kzone": "vzone", "kztwo": "vztwo"}
    Rendered:    <call>Nzme({"kzone": "vzone", "kztwo": "vztwo"})</call>
    Learned:     head "<call>", parts [ToolName, FixedText "(", JsonArguments], tail ")</call>"

A second call shows what stands between two, and which number counts them. A format is used only if it reads back a
hard sample: two different tools, with optional, referenced and quoted strings and values of every other type.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise, product
from typing import Any, NamedTuple

from kvport.text.chat.atoms import atoms, common_end, common_start, first_atom, last_atom, starts_with_tag
from kvport.text.chat.template import ANSWER, ASKED, ChatTemplate
from kvport.text.tools.call_format import CallFormat
from kvport.text.tools.samples import ID_STYLES, NAME, SAMPLE_ID, CallStyle, SampleWriter
from kvport.text.tools.scanner import MismatchError, Scanner
from kvport.text.tools.syntax import (
    CDATA,
    KEY,
    CallId,
    CallNumber,
    CallPart,
    FixedText,
    HeaderEnd,
    JsonArguments,
    JsonCall,
    QuotedArguments,
    TaggedArguments,
    ToolCall,
    ToolName,
)

_SIMPLE = {"kzone": "vzone", "kztwo": "vztwo"}
_HARD = [
    ToolCall(NAME, {"kzone": 'é "1" {<a>}\n\\t 2', "kztwo": "3", "count": 4, "sure": True, "more": [{"a": "b"}]}),
    ToolCall("other_tool", {"year": "2024", "query": '"red fox"', "share": -0.5}),
]
_HARD_SCHEMAS: dict[str, dict[str, Any]] = {
    NAME: {"properties": {"kzone": {"type": "string"}, "kztwo": {"type": "string"}, "count": {"type": "integer"}}},
    "other_tool": {
        "properties": {"year": {"$ref": "#/$defs/year"}, "query": {"anyOf": [{"type": "string"}, {"type": "null"}]}},
        "$defs": {"year": {"enum": ["2024", "2025"]}},
    },
}
_HARD_SCHEMAS[NAME]["properties"] |= {"sure": {"type": "boolean"}, "more": {"type": "array"}}
_HARD_SCHEMAS["other_tool"]["properties"] |= {"share": {"type": "number"}}
_TYPED_SAMPLES: dict[str, tuple[Any, str]] = {
    "integer": (7171, "7171"),
    "number": (7171.5, "7171"),
    "boolean": (True, "[Tt]rue"),
    "null": (None, "null|None"),
    "array": ([7171], r"\[\s*7171"),
    "object": ({"kzsub": 7171}, r"\{[^{]*kzsub"),
}
"""A value of each type, and a regex for how its text begins."""


class ToolConventions(NamedTuple):
    """A template's format, and the form in which it takes tools and earlier calls."""

    format: CallFormat
    style: CallStyle
    lists_tools: bool
    """Whether it shows the model its tools."""
    shows_definitions: bool
    """Whether it shows what a schema's `$ref` points to. One that writes schemas in its own notation may not."""
    needs_tools: bool
    """Whether it writes earlier calls only when it is given tools."""
    calls_stand_alone: bool
    """Whether it leaves out the calls of a message that also has text."""
    example: str
    """A call as it writes one, to show a model whose template lists no tools."""
    closing: str
    """What follows the calls, up to the end of the turn."""
    turn_end: str
    """The tag that ends a turn of calls, where that is not the one that ends any other."""


class _Span(NamedTuple):
    start: int
    end: int
    part: CallPart


@lru_cache(maxsize=8)
def conventions_of(template: ChatTemplate) -> ToolConventions | None:
    """Learn the template's format. Return None unless it writes calls in a way that can be read back."""
    if "tool_calls" not in template.source:
        return None
    for ids, text_arguments in product(ID_STYLES, (False, True)):
        writer = SampleWriter(template, CallStyle(text_arguments, ids))
        if not writer.takes_id("1"):
            continue
        for found in _formats(writer):
            if _reads_back(writer, found):
                return _conventions(template, writer, found)
    return None


def _conventions(template: ChatTemplate, writer: SampleWriter, found: CallFormat) -> ToolConventions:
    call = ToolCall(NAME, _SIMPLE)
    ending = last_atom(found.tail)
    has_own_end = not writer.closes_calls(call) and starts_with_tag(ending) and ending not in (found.between or "")
    schema = {"type": "object", "properties": {"kzone": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"enum": ["vzone"]}}}
    referring = {"type": "function", "function": {"name": NAME, "description": "A sample.", "parameters": schema}}
    lists_tools = NAME in writer.render([], [call])
    return ToolConventions(
        found,
        writer.style,
        lists_tools=lists_tools,
        shows_definitions=not lists_tools or "vzone" in template.sample([ASKED], True, tools=[referring]),
        needs_tools=NAME not in template.sample([ASKED, writer.message([call])]),
        calls_stand_alone=NAME not in writer.write([call], ANSWER),
        example=writer.write([ToolCall("tool_name", {"argument_name": "value"})]),
        closing=writer.shared_closing,
        turn_end=ending if has_own_end else "",
    )


def _reads_back(writer: SampleWriter, found: CallFormat) -> bool:
    """Return whether the format reads the hard sample back unchanged, one call at a time and several together."""
    hard = _HARD
    if any(isinstance(part, QuotedArguments) and not part.closing for part in found.parts):
        hard = [_HARD[0], ToolCall(_HARD[1].name, _HARD[1].arguments | {"query": "red fox"})]  # Quotes are Python's.
    samples = [[call] for call in hard] + ([] if found.between is None else [[*hard, hard[0]]])
    for calls in samples:
        text = writer.write(calls)
        is_found = found.opens(text, _HARD_SCHEMAS) if found.is_bare else text.startswith(found.trigger or "")
        if not is_found or found.read(text, _HARD_SCHEMAS) != calls:
            return False
    return True


def _formats(writer: SampleWriter) -> Iterator[CallFormat]:
    """Yield formats that explain the simple sample, the likeliest first."""
    call = ToolCall(NAME, _SIMPLE)
    one, two = writer.write([call]), writer.write([call, call])
    after_text = writer.between_text_and(call)
    after_text = "" if after_text in writer.framing.endings else after_text
    for arguments in [*_json_spans(one)][:1] or _keyed_spans(one, writer):
        spans = sorted([arguments, *_word_spans(one, two, arguments)], key=lambda span: span.start)
        parts = [spans[0].part]
        for before, span in pairwise(spans):
            gap = one[before.end : span.start]
            parts += [CallId(gap)] if isinstance(span.part, CallId) else [FixedText(gap), span.part]
        head, tail = one[: spans[0].start], one[spans[-1].end :]
        is_in_header = bool(writer.framing.header) and head[:1].isalnum()
        single = _with_header(CallFormat(head, parts, None, tail, after_text, is_in_header), writer)
        if single.is_bare and not (isinstance(parts[0], JsonCall) or NAME in single.opening_of(NAME)):
            continue
        # The second call's text differs from the first's in its id and its number alone.
        body = re.sub(r"\d", r"\\d", re.escape(one[spans[0].start : spans[-1].end]))
        if found := re.fullmatch(f"{re.escape(head)}{body}(.*){body}(.*)", two, re.DOTALL):
            yield replace(single, between=found[1], tail=found[2])
        yield single


def _with_header(found: CallFormat, writer: SampleWriter) -> CallFormat:
    """Recognise a call that names its tool in the header of a message, whose other fields follow the name."""
    header = writer.framing.header
    match found.parts:
        case [ToolName() as name, FixedText(text), *rest] if len(atoms(header)) > 2 and starts_with_tag(header):
            channel, body = "".join(atoms(text)[:2]), last_atom(header)
            if found.is_in_header and first_atom(text) == first_atom(header) and text.endswith(body):
                return replace(found, parts=[name, HeaderEnd(channel, text[len(channel) : -len(body)], body), *rest])
    return found


def _word_spans(one: str, two: str, arguments: _Span) -> Iterator[_Span]:
    """Find the sample's name, id and number outside its arguments."""
    outside = one[: arguments.start] + "\0" * (arguments.end - arguments.start) + one[arguments.end :]
    for found in re.finditer(rf"({NAME})|({SAMPLE_ID})|(?<!\d)[01](?!\d)", outside):
        if found[1] or found[2]:
            yield _Span(*found.span(), ToolName() if found[1] else CallId(""))
        elif (following := f"{one[: found.start()][-3:]}{int(found[0]) + 1}") in two and following not in one:
            yield _Span(*found.span(), CallNumber())


def _json_spans(text: str) -> Iterator[_Span]:
    """Find objects that are the whole call or its arguments, the outermost first."""
    for brace in re.finditer(r"\{(?=\s*[\"'])", text):
        with suppress(MismatchError, ValueError):
            scanner = Scanner(text, brace.start())
            value = scanner.object()
            if value == _SIMPLE:
                yield _Span(brace.start(), scanner.position, JsonArguments())
            keys, held = list(value), [_SIMPLE if own == json.dumps(_SIMPLE) else own for own in value.values()]
            name, arguments = keys[held.index(NAME)], keys[held.index(_SIMPLE)]
            others = tuple(key for key in keys if key not in (name, arguments))
            yield _Span(brace.start(), scanner.position, JsonCall(name, arguments, others))


def _keyed_spans(text: str, writer: SampleWriter) -> Iterator[_Span]:
    """Find arguments that are written one by one, each with its key."""
    found = re.search(f"{NAME}(.*?)kzone(.+?)vzone(.+?)kztwo\\2vztwo(.*)", text, re.DOTALL)
    if not found or not found[2].strip():
        return
    before, middle, between, after = found.groups()
    between, after = between.replace("kzone", KEY), after.replace("kztwo", KEY)
    closing = common_start(between, after)
    opening = common_end(before, between[len(closing) :])
    separator = between[len(closing) : len(between) - len(opening)]
    start, end = found.end(1) - len(opening), found.start(4) + len(closing.replace(KEY, "kztwo"))
    backwards = writer.write([ToolCall(NAME, dict(reversed(_SIMPLE.items())))])
    is_sorted = backwards.find("kzone") < backwards.find("kztwo")
    quote = middle[-1] if middle[-1] in "'\"" and closing.startswith(middle[-1]) else closing
    suffix = closing.removeprefix(quote)
    if middle.endswith(quote) and ((separator + opening).strip() or quote in ("'", '"')):
        comma = separator if separator + opening + suffix else ", "  # A template may forget it, and a model does not.
        for has_escapes in (True, False):
            quoted = QuotedArguments(opening, middle.removesuffix(quote), quote, comma, is_sorted, has_escapes, suffix)
            yield _Span(start, end, quoted)
    if closing.strip():
        has_cdata = CDATA[0] in writer.write(_HARD[:1])
        typed = _typed_tags(writer, start, (opening, middle))
        yield _Span(start, end, TaggedArguments(opening, middle, closing, separator, is_sorted, typed, has_cdata))


def _typed_tags(writer: SampleWriter, start: int, for_string: tuple[str, str]) -> dict[str, tuple[str, str]]:
    """Find what stands before and after the key for a value of each other type, if that differs from a string's."""
    tags = {}
    for kind, (value, spelling) in _TYPED_SAMPLES.items():
        text = writer.write([ToolCall(NAME, {"kzone": value})])[start:]
        if found := re.match(f"(.*?)kzone(.*{re.escape(for_string[1][-1])})(?:{spelling})", text, re.DOTALL):
            tags[kind] = found[1], found[2]
    if tags.get("integer", for_string) == for_string:
        return {}
    return {kind: tags.get(kind, tags["integer"]) for kind in _TYPED_SAMPLES}
