"""Renders a chat, and checks that the text of every message is in the result.

Templates trim and escape a text, so the result is searched for its words. A short text may occur by chance, so the chat
is also rendered once more with a numbered tag at each end of every text, and all the tags must come out.

    user: "Hi"  ->  "<fence>00000000Hi<fence>00000001"

Where a template drops or refuses a message that it could show in another arrangement, that arrangement is used.
"""

import re
import secrets
from collections.abc import Iterator, Mapping
from itertools import filterfalse, takewhile
from typing import Any

from kvport.text.chat.template import ChatTemplate
from kvport_common.errors import KvportError

Json = dict[str, Any]

_FENCE = str(secrets.randbits(64) + 10**20)  # Digits survive `tojson`, escaping and changes of case.
_TAG = re.compile(rf"{_FENCE}(\d{{8}})")
_WORD = re.compile("[a-z0-9]+")  # What no escaping changes.
_QUOTED_CHARACTERS = 40
_SILENT_USER = {"role": "user", "content": ""}  # For templates that insist on alternating roles.


def render_chat(
    template: ChatTemplate, messages: list[Json], add_generation_prompt: bool, variables: Mapping[str, Any]
) -> str:
    """Render the first arrangement of the messages that loses no text, or raise why the given one failed."""
    failures: list[KvportError] = []
    for arranged in _arrangements(messages):
        try:
            tagged = [_tagged(message, number) for number, message in enumerate(arranged)]
            _require_tags(arranged, template.render(tagged, add_generation_prompt, variables))
            text = template.render(arranged, add_generation_prompt, variables)
            _require_words(arranged, text, template)
            return text
        except KvportError as error:
            failures.append(error)
    raise failures[0]


def _tags(message: Json, number: int) -> list[int]:
    """Number the ends of a text. An answer has no opening tag, as templates drop the thinking that it begins with."""
    if not (message.get("content") or "").strip():
        return []
    return [2 * number + 1] if message["role"] == "assistant" else [2 * number, 2 * number + 1]


def _tagged(message: Json, number: int) -> Json:
    if not (tags := [f"{_FENCE}{tag:08}" for tag in _tags(message, number)]):
        return message
    return message | {"content": "".join([*tags[:-1], message["content"], tags[-1]])}


def _require_tags(messages: list[Json], text: str) -> None:
    found = [int(tag) for tag in _TAG.findall(text)]
    anywhere, remaining = set(found), iter(found)
    for number, message in enumerate(messages):
        tags = _tags(message, number)
        if not anywhere.issuperset(tags):
            raise _lost(message, "leaves out" if anywhere.isdisjoint(tags) else "cuts")
        # Templates are free to place the instructions.
        if message["role"] != "system" and not all(tag in remaining for tag in tags):
            raise _lost(message, "changes the order of")


def _require_words(messages: list[Json], text: str, template: ChatTemplate) -> None:
    """Find each word in turn, but for those that the template spells: it may remove a command such as /no_think."""
    text, spelt = text.lower(), set(_WORD.findall(template.source.lower()))
    for roles in (["system"], ["user", "tool"]):
        position = 0
        for message in (message for message in messages if message["role"] in roles):
            for word in filterfalse(spelt.__contains__, _WORD.findall((message.get("content") or "").lower())):
                if (position := text.find(word, position)) < 0:
                    raise _lost(message, "cuts")
                position += len(word)


def _lost(message: Json, fault: str) -> KvportError:
    return KvportError(
        f"This model's chat template {fault} the {message['role']} message that begins "
        f"{message['content'][:_QUOTED_CHARACTERS]!r}, so the model would not see what was sent. "
        "Change the messages, or give plain text."
    )


def _arrangements(messages: list[Json]) -> Iterator[list[Json]]:
    """Yield the messages as they are, and then each different arrangement that keeps their texts in order."""
    yield messages
    tried = [messages]
    for own in (messages, _with_remarks_apart(messages), _with_remarks_apart(messages, _SILENT_USER)):
        for arranged in (own, _with_one_system_message(own), _without_system_messages(own)):
            if arranged not in tried:
                tried.append(arranged)
                yield arranged


def _with_one_system_message(messages: list[Json]) -> list[Json]:
    """Join the system messages that open the chat, and give any later one to the user."""
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    joined = [opening[0] | {"content": _joined(opening)}] if opening else []
    return joined + _without_system_messages(messages[len(opening) :])


def _without_system_messages(messages: list[Json]) -> list[Json]:
    """Make each system message a part of the user's turn that it touches, or else a user's turn of its own."""
    runs: list[list[Json]] = []
    for message in messages:
        if runs and {runs[-1][-1]["role"], message["role"]} in ({"system"}, {"system", "user"}):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        run[0] if len(run) == 1 and run[0]["role"] != "system" else {"role": "user", "content": _joined(run)}
        for run in runs
    ]


def _with_remarks_apart(messages: list[Json], *between: Json) -> list[Json]:
    """Give the text beside an assistant's calls a turn of its own: many templates write either text or calls."""
    arranged = []
    for message in messages:
        if message.get("tool_calls") and (message.get("content") or "").strip():
            arranged += [{"role": "assistant", "content": message["content"]}, *between, message | {"content": ""}]
        else:
            arranged.append(message)
    return arranged


def _joined(messages: list[Json]) -> str:
    return "\n\n".join(message["content"] for message in messages if message["content"])
