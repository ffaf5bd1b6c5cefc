"""Has a chat template write sample answers, and cuts off what it writes around every answer."""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from kvport.text.answer import Framing
from kvport.text.chat.atoms import after_common_start, common_end, first_atom, last_atom, squashed, starts_with_tag
from kvport.text.chat.template import ANSWER, ASKED, QUESTION, ChatTemplate
from kvport.text.chat.thinking import thinking_marks
from kvport.text.constraints.schemas import type_of
from kvport.text.tools.syntax import ToolCall

Json = dict[str, Any]
IdStyle = Literal["any", "short", "named"]

ID_STYLES: tuple[IdStyle, ...] = ("any", "short", "named")
NAME = "Nzme"
SAMPLE_ID = r"call_Idzabcde\d_and_more|Idzabcde\d"
"""A regex for the ids of sample calls."""


class CallStyle(NamedTuple):
    """The form in which a template takes earlier calls."""

    text_arguments: bool = False
    """Whether it wants the arguments as JSON text, and not as a mapping."""
    ids: IdStyle = "any"
    """`short` is nine letters and digits. `named` is for a template that writes a call's id in place of its name."""

    def call_id(self, given: str, name: str, number: int) -> str:
        """Return the id under which the template takes a chat's call number `number`, whose own id is `given`."""
        if self.ids == "named":
            return f"functions.{name}:{number}"
        if self.ids == "any" or re.fullmatch("[a-zA-Z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]

    def call(self, call_id: str, name: str, arguments: Any) -> Json:
        """Make one entry of a message's `tool_calls`."""
        written = json.dumps(arguments, ensure_ascii=False) if self.text_arguments else arguments
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": written}}


class SampleWriter:
    """Renders sample answers with one template, and keeps of each only what the model itself would write."""

    def __init__(self, template: ChatTemplate, style: CallStyle) -> None:
        self._template, self.style, self._thinking = template, style, thinking_marks(template)
        call = ToolCall(NAME, {"kzone": "vzone"})
        self._start = self._turn([], [call]).rstrip()
        if self._thinking and not self._thinking.is_message:
            for mark in (self._thinking.closing, self._thinking.opening):
                self._start = self._start.removesuffix(mark).rstrip()
        before, answer, after = self._turn([self.message([], ANSWER)], [call]).partition(ANSWER)
        if not squashed(before).startswith(squashed(self._start)):
            self._start = before.rstrip()
        header = self._without_start(before) if answer else ""
        # Of the marks after a text, those that also follow calls end the turn.
        shared = common_end(after.strip(), self._turn([self.message([call])], [call]).strip())
        self._closing = shared.strip() if header and shared.strip() else after.strip()
        self.shared_closing = shared.strip()
        self.framing = self._framing(header, after.strip(), call)

    def message(self, calls: Sequence[ToolCall], content: str = "") -> Json:
        """Make an assistant's message with these calls."""
        listed = [self.style.call(self._id(call, n), call.name, call.arguments) for n, call in enumerate(calls)]
        return {"role": "assistant", "content": content} | ({"tool_calls": listed} if calls else {})

    def render(self, messages: list[Json], calls: Sequence[ToolCall]) -> str:
        """Render a question and then the messages, or else the prompt for an answer, with the tools of `calls`."""
        tools = {call.name: _tool_for(call) for call in calls}
        return self._template.sample([ASKED, *messages], not messages, tools=list(tools.values()))

    def write(self, calls: Sequence[ToolCall], content: str = "") -> str:
        """Return what a model writes for these calls, up to the end of its turn."""
        text = self._without_start(self._turn([self.message(calls, content)], calls))
        if self._closing and self._closing in text:
            return text.partition(self._closing)[0].strip()
        shared = self.shared_closing if len(self.shared_closing) > len(last_atom(self._closing)) else ""
        return text.strip().removesuffix(shared).rstrip()

    def takes_id(self, given: str) -> bool:
        """Return whether the template writes a call that a client gave this id."""
        call = self.style.call(self.style.call_id(given, NAME, 0), NAME, {"kzone": "vzone"})
        return bool(self._turn([self.message([]) | {"tool_calls": [call]}], [ToolCall(NAME, {"kzone": "vzone"})]))

    def closes_calls(self, call: ToolCall) -> bool:
        """Return whether a turn of calls ends as any other does."""
        return self._closing in self._without_start(self._turn([self.message([call])], [call]))

    def between_text_and(self, call: ToolCall) -> str:
        """Return what stands between an answer's text and its calls, beyond what calls always begin with."""
        alone, after_text = self.write([call]), self.write([call], ANSWER).partition(ANSWER)[2]
        return after_text.removesuffix(alone).strip() if alone and after_text.endswith(alone) else ""

    def _id(self, call: ToolCall, number: int) -> str:
        given = f"Idzabcde{number}"
        return self.style.call_id(given if self.style.ids == "short" else f"call_{given}_and_more", call.name, number)

    def _turn(self, messages: list[Json], calls: Sequence[ToolCall]) -> str:
        """Return what the template writes after the question."""
        text = self.render(messages, calls) or self._template.sample([ASKED, *messages], not messages)
        return text.rpartition(QUESTION)[2] if QUESTION in text else ""

    def _without_start(self, text: str) -> str:
        text = after_common_start(text, self._start)
        return self._thinking.without_empty(text) if self._thinking else text.lstrip()

    def _framing(self, header: str, after: str, call: ToolCall) -> Framing:
        if not header:
            return Framing(closing=after)
        endings = [first_atom(after), self.between_text_and(call)]
        if self._thinking and self._thinking.is_message:
            endings.append(self._thinking.closing)
        header = header.rstrip() if starts_with_tag(last_atom(header)) else header
        return Framing(header, tuple(dict.fromkeys(filter(starts_with_tag, endings))), after)


@lru_cache(maxsize=8)
def framing_of(template: ChatTemplate, style: CallStyle) -> Framing:
    """Learn what the template writes around the text of an answer."""
    return SampleWriter(template, style).framing


def _tool_for(call: ToolCall) -> Json:
    """Make the definition of a tool that the call fits."""
    properties: dict[str, Json] = {
        key: {"type": type_of(value), "description": key} for key, value in call.arguments.items()
    }
    for schema in properties.values():
        schema |= {"items": {"type": "object"}} if schema["type"] == "array" else {}
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": call.name, "description": "A sample.", "parameters": parameters}}
