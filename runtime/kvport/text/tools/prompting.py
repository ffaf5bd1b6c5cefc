"""Puts a conversation with tools into the form that a model's template takes."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from kvport.text.chat.template import ANSWER, ASKED, ChatTemplate
from kvport.text.constraints.schemas import inlined
from kvport.text.tools.call_format import PLAIN, CallFormat
from kvport.text.tools.learning import ToolConventions, conventions_of
from kvport_common.errors import KvportError

Json = dict[str, Any]

_OPTIONAL_FIELDS: Json = {"description": "", "parameters": {"type": "object", "properties": {}}}
_PLAIN_INSTRUCTIONS = (
    'To call one, answer with nothing but a line of JSON: {"name": "the tool\'s name", "arguments": {...}}. '
    "Write one such line for each call. You will then get the results."
)


def with_tools(
    template: ChatTemplate, messages: list[Json], tools: Sequence[Json]
) -> tuple[list[Json], Json, CallFormat]:
    """Turn OpenAI's messages and tools into the template's messages, its variables, and the format of calls."""
    conventions, messages = conventions_of(template), _with_names(messages)
    if conventions is None or (conventions.needs_tools and not tools):
        return _with_listing(template, _in_plain_form(messages), tools, _PLAIN_INSTRUCTIONS), {}, PLAIN
    native = _in_native_form(messages, conventions)
    if not tools:
        return native, {}, conventions.format
    if not conventions.shows_definitions:
        tools = [_with_definitions_in_place(tool) for tool in tools]
    completed = [tool | {"function": tool["function"] | (_OPTIONAL_FIELDS | tool["function"])} for tool in tools]
    for shown in (list(tools), completed) if conventions.lists_tools else ():  # Some cannot do without optional fields.
        if template.sample([ASKED], True, tools=shown):
            return native, {"tools": shown}, conventions.format
    # The template lists no tools, or fails on these schemas.
    instructions = f"To call one, answer in exactly this form:\n{conventions.example}"
    variables = {"tools": [] if conventions.lists_tools else completed}
    return _with_listing(template, native, tools, instructions), variables, conventions.format


def _with_definitions_in_place(tool: Json) -> Json:
    schema = tool["function"].get("parameters")
    return tool | {"function": tool["function"] | {"parameters": inlined(schema)}} if schema else tool


def _with_names(messages: list[Json]) -> list[Json]:
    """Give each result the name of its tool, which OpenAI's form leaves to the id."""
    names: dict[str, str] = {}
    named = []
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        name = names.get(message.get("tool_call_id", ""))
        named.append({"name": name} | message if name else message)
    return named


def _arguments(call: Json) -> Any:
    given = call["function"].get("arguments") or {}
    try:
        return json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        raise KvportError(f"The arguments of an earlier call to {call['function']['name']} are not JSON.") from None


def _in_native_form(messages: list[Json], conventions: ToolConventions) -> list[Json]:
    """Fit earlier calls and their ids to the template. Where it takes one call in a turn, its result follows each."""
    style, native, ids = conventions.style, list[Json](), dict[str, str]()
    waiting: list[Json] = []
    count = 0
    for message in messages:
        if "tool_call_id" in message:
            given = message["tool_call_id"]
            native.append(message | {"tool_call_id": ids.get(given) or style.call_id(given, "tool", count)})
            native += [waiting.pop()] if waiting else []
            continue
        native += reversed(waiting)
        calls, waiting = [], []
        for call in message.get("tool_calls", ()):
            name, count = call["function"]["name"], count + 1
            ids[call["id"]] = style.call_id(call["id"], name, count - 1)
            calls.append(style.call(ids[call["id"]], name, _arguments(call)))
        if calls and message["content"] and conventions.calls_stand_alone:
            native.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        if conventions.format.between is None:
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in reversed(calls[1:])]
            calls = calls[:1]
        native.append(message | {"tool_calls": calls} if calls else message)
    return native + waiting[::-1]


def _in_plain_form(messages: list[Json]) -> list[Json]:
    """Write calls and results as ordinary text, for a template that has no form for them."""
    plain: list[Json] = []
    for role, group in groupby(messages, key=lambda message: "user" if message["role"] == "tool" else message["role"]):
        turns = list(group)
        if any(message["role"] == "tool" for message in turns):  # Many templates want the roles to alternate.
            plain.append({"role": role, "content": "\n".join(map(_plain_text, turns))})
        else:
            plain += [{**message, "content": _plain_text(message), "tool_calls": None} for message in turns]
    return plain


def _with_listing(template: ChatTemplate, messages: list[Json], tools: Sequence[Json], how: str) -> list[Json]:
    """List the tools in the system message, or in the first message where the template takes none."""
    if not tools:
        return messages
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions, (first, *rest) = f"You can call these tools:\n{listed}\n{how}", messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    if ANSWER in template.sample([{"role": "system", "content": ANSWER}, ASKED], True):
        return [{"role": "system", "content": instructions}, *messages]
    return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]


def _plain_text(message: Json) -> str:
    if message["role"] == "tool":
        return f"Result of {message.get('name', 'the call')}: {message['content']}"
    calls = [
        {"name": call["function"]["name"], "arguments": _arguments(call)} for call in message.get("tool_calls", ())
    ]
    return "\n".join(filter(None, [message["content"], *(json.dumps(call, ensure_ascii=False) for call in calls)]))
