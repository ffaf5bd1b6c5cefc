"""Defines a chat's messages, in OpenAI's form. The commands, `batch` and the server all read them with this type."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from types import MappingProxyType
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from kvport_common.errors import KvportError

Json = dict[str, Any]

_TEMPLATE_ROLES = {"developer": "system", "function": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")


class Lenient(BaseModel):
    """An object whose unknown fields are ignored: clients send an answer back with whatever their library added."""

    model_config = ConfigDict(strict=True, extra="ignore", defer_build=True)


class Part(Lenient):
    """One part of a message's content."""

    type: str
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _require_text(self) -> Self:
        if self.type not in (*_TEXT_PARTS, "refusal"):
            raise ValueError(f"This model takes text only, and this part is of type {self.type[:50]!r}")
        if self.text is None and self.refusal is None:
            raise ValueError('A part needs its "text"')
        return self


class CalledFunction(Lenient):
    """The function and arguments of an earlier tool call."""

    name: str
    arguments: str | Json | None = None


class CalledCustomTool(Lenient):
    """The name and input of an earlier call to a tool of type `custom`."""

    name: str
    input: str


class EarlierCall(Lenient):
    """A tool call in one of the assistant's earlier messages."""

    id: str | None = None
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None

    @model_validator(mode="after")
    def _require_function(self) -> Self:
        if self.custom:  # To the model, a custom tool is a function of one string.
            self.function = CalledFunction(name=self.custom.name, arguments={"input": self.custom.input})
        if self.function is None:
            raise ValueError('A call needs its "function"')
        return self


class Message(Lenient):
    """One message of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Annotated[list[Part], Field(fail_fast=True)] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: Annotated[list[EarlierCall], Field(fail_fast=True)] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None
    audio: Any = None
    images: Any = None

    @model_validator(mode="after")
    def _require_text(self) -> Self:
        if self.audio or self.images:
            raise ValueError(f"This model takes text only, and this message has {'audio' if self.audio else 'images'}")
        if self.role != "assistant" and self.calls:
            raise ValueError("Only the assistant's messages have tool calls")
        may_be_null = self.role in ("assistant", "tool", "function") and "content" in self.model_fields_set
        if self.content is None and not (may_be_null or self.calls or self.refusal or self.thinking):
            raise ValueError('A message needs its text in "content"')
        return self

    @property
    def text(self) -> str:
        """The content as one string."""
        if isinstance(self.content, str):
            return self.content or self.refusal or ""
        return "".join(part.text or part.refusal or "" for part in self.content or ()) or self.refusal or ""

    @property
    def thinking(self) -> str | None:
        """The assistant's thinking, under either of its names."""
        return self.reasoning_content or (self.reasoning if isinstance(self.reasoning, str) else None)

    @property
    def calls(self) -> list[EarlierCall]:
        """The tool calls, in their present or their older form."""
        return self.tool_calls or ([EarlierCall(function=self.function_call)] if self.function_call else [])


class ToolOffer(NamedTuple):
    """The tools of one request, and what it asks of their calls."""

    tools: Sequence[Json] = ()
    """What the model is shown, in the shape of OpenAI's chat API."""
    callable: Mapping[str, Json] = MappingProxyType({})
    """The tools that may be called, each with the schema of its arguments."""
    strict: frozenset[str] = frozenset()
    """Those whose calls are held to their schema even where no call is required."""
    required: bool = False
    several: bool = True
    """Whether one answer may have more than one call."""


@dataclass(frozen=True)
class ChatPrompt:
    """A prompt that the model's chat template makes of messages."""

    messages: Sequence[Message]
    tools: ToolOffer | None = None
    add_generation_prompt: bool = True
    split_thinking: bool = False
    """Whether the answer's thinking goes into its events' `reasoning`, and not into their `text`."""

    @classmethod
    def read(cls, messages: Any) -> Self:
        """Check a list of messages that are given as JSON objects."""
        try:
            return cls(_Listed.model_validate({"messages": messages}).messages)
        except ValidationError as error:
            path, reason = first_problem(error)
            raise KvportError(f'{path}: {reason}. A message is like {{"role": "user", "content": "..."}}.') from None


class _Listed(Lenient):
    messages: list[Message] = Field(min_length=1, fail_fast=True)


def first_problem(error: ValidationError) -> tuple[str, str]:
    """Find the field that failed validation, as a dotted path, and the reason."""
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    # A union reports each type that it tried. The one that got deepest is the one that the caller meant.
    of_first_field = [problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(of_first_field, key=lambda problem: len(problem["loc"]))
    steps = [str(step) for step in problem["loc"] if step != "str" and "[" not in str(step)]
    return ".".join(steps)[:200], problem["msg"].removeprefix("Value error, ")


def template_messages(messages: Sequence[Message]) -> list[Json]:
    """Convert messages to the dicts that a chat template reads, with tool results in the order of their calls.

    Many templates show no call ids, so a result's place is all that ties it to its call.
    """
    converted: list[Json] = []
    unanswered: OrderedDict[str, None] = OrderedDict()
    given = (_as_dict(message, number) for number, message in enumerate(messages))
    for are_results, run in groupby(given, key=lambda message: message["role"] == "tool"):
        if are_results:
            converted += _in_call_order(list(run), unanswered)
            continue
        for message in run:
            if ids := [call["id"] for call in message.get("tool_calls", ())]:
                if "tool_calls" not in (converted[-1] if converted else ()):
                    unanswered.clear()
                unanswered.update(dict.fromkeys(ids))
            converted.append(message)
    return converted


def _as_dict(message: Message, number: int) -> Json:
    calls = [
        {"id": call.id or f"c{number:05}{index:03}", "function": dict(call.function or {})}
        for index, call in enumerate(message.calls)
    ]
    role = _TEMPLATE_ROLES.get(message.role, message.role)
    optional = {
        "name": message.name,
        "reasoning_content": message.thinking,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id if role == "tool" else None,
    }
    return {"role": role, "content": message.text} | {key: value for key, value in optional.items() if value}


def _in_call_order(results: list[Json], unanswered: OrderedDict[str, None]) -> list[Json]:
    """Sort successive results, and take their calls off the front of `unanswered`."""
    named = {result.get("tool_call_id") for result in results}
    free = (call_id for call_id in unanswered if call_id not in named)
    for result in results:
        if "tool_call_id" not in result and not result.setdefault("tool_call_id", next(free, None)):
            raise KvportError("A tool message needs the tool_call_id of its call.")
    answered = {result["tool_call_id"] for result in results}
    places = {call_id: place for place, call_id in enumerate(takewhile(answered.__contains__, unanswered))}
    if any(call_id in unanswered and call_id not in places for call_id in answered):
        missing = next(call_id for call_id in unanswered if call_id not in places)
        raise KvportError(
            f"The tool call {missing[:50]!r} has no result, and a later call has, which the model would take for the "
            "first one's. Send the results of all calls together."
        )
    for call_id in places:
        del unanswered[call_id]
    return sorted(results, key=lambda result: places.get(result["tool_call_id"], len(places)))
