"""A conversation with tools, in the form that a model's template takes."""

import hashlib
import json
import re
from itertools import groupby
from typing import Any

from kvport.errors import KvportError
from kvport.text.chat_template import ANSWER, ASKED, ChatTemplate
from kvport.text.tools.call_format import PLAIN, CallFormat
from kvport.text.tools.learning import Habits, habits_of

Json = dict[str, Any]

NO_ARGUMENTS: Json = {"type": "object", "properties": {}}
_INSTRUCTIONS = (
    "You can call these tools:\n{tools}\n"
    'To call one, answer with nothing but a line of JSON: {{"name": "the tool\'s name", "arguments": {{...}}}}. '
    "Write one such line for each call. You will then get the results."
)


def with_tools(template: ChatTemplate, messages: list[Json], tools: list[Json]) -> tuple[list[Json], Json, CallFormat]:
    """From OpenAI's messages and tools: the template's messages, its variables, and how the model writes calls."""
    habits, messages = habits_of(template), _with_names(messages)
    if habits is None or (habits.needs_tools and not tools):
        return _in_plain_form(template, messages, tools), {}, PLAIN
    if tools and not template.sample([ASKED], True, tools=tools):  # Some cannot do without the optional fields.
        defaults = {"description": "", "parameters": NO_ARGUMENTS}
        tools = [tool | {"function": tool["function"] | (defaults | tool["function"])} for tool in tools]
    native = [own for message in messages for own in _in_native_form(message, habits)]
    return native, {"tools": tools or None}, habits.format


def _with_names(messages: list[Json]) -> list[Json]:
    """A result gets the name of its tool, which OpenAI's form leaves to the id."""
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


def _in_native_form(message: Json, habits: Habits) -> list[Json]:
    def fitted(call_id: str) -> str:
        fits = not habits.short_ids or re.fullmatch("[a-zA-Z0-9]{9}", call_id)
        return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        return [message | {"tool_call_id": fitted(message["tool_call_id"])}]
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(_arguments(call), ensure_ascii=False) if habits.text_arguments else _arguments(call)
        function = {"name": call["function"]["name"], "arguments": arguments}
        calls.append({"id": fitted(call["id"]), "type": "function", "function": function})
    if not calls:
        return [message]
    groups = [[call] for call in calls] if habits.format.between is None else [calls]
    return [message | {"tool_calls": group} for group in groups]


def _in_plain_form(template: ChatTemplate, messages: list[Json], tools: list[Json]) -> list[Json]:
    plain: list[Json] = []
    for role, group in groupby(messages, key=lambda message: "user" if message["role"] == "tool" else message["role"]):
        turns = list(group)
        if any(message["role"] == "tool" for message in turns):  # Many templates want the roles to alternate.
            plain.append({"role": role, "content": "\n".join(map(_plain_text, turns))})
        else:
            plain += [{**message, "content": _plain_text(message), "tool_calls": None} for message in turns]
    if not tools:
        return plain
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions, (first, *rest) = _INSTRUCTIONS.format(tools=listed), plain
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    if ANSWER in template.sample([{"role": "system", "content": ANSWER}, ASKED], True):
        return [{"role": "system", "content": instructions}, *plain]
    return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]


def _plain_text(message: Json) -> str:
    if message["role"] == "tool":
        return f"Result of {message.get('name', 'the call')}: {message['content']}"
    calls = [
        {"name": call["function"]["name"], "arguments": _arguments(call)} for call in message.get("tool_calls", ())
    ]
    return "\n".join(filter(None, [message["content"], *(json.dumps(call, ensure_ascii=False) for call in calls)]))
