"""Renders messages with a model's Jinja chat template, as transformers renders them."""

import json
import re
from collections.abc import Collection, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from kvport.format.manifest import Manifest
from kvport.text.chat.sandbox import BoundedEnvironment, render
from kvport_common.errors import KvportError

# Samples show how a template writes things. Their words are in no template.
QUESTION, ANSWER = "Qzuestion", "Azwer"
ASKED = {"role": "user", "content": QUESTION}


class ChatTemplate(NamedTuple):
    """A template's source, and the special tokens that it may name, such as `bos_token`."""

    source: str
    special_tokens: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, info: Manifest) -> "ChatTemplate":
        """Return the model's template, or raise if it has none."""
        if info.chat_template is None:
            raise KvportError(
                "This model has no chat template. Give it plain text, or add one: "
                "kvport edit MODEL OUT --chat-template FILE"
            )
        return cls(info.chat_template, tuple(info.special_tokens.items()))

    def render(
        self, messages: list[dict[str, Any]], add_generation_prompt: bool, variables: Mapping[str, Any] | None = None
    ) -> str:
        """Render the messages. The text has the model's special tokens, so encode it without adding any."""
        shaped = [_shaped(message, _roles_in_parts(self)) for message in messages]
        return self._render(shaped, add_generation_prompt, variables)

    def _render(
        self, messages: list[dict[str, Any]], add_generation_prompt: bool, variables: Mapping[str, Any] | None = None
    ) -> str:
        everything = {
            **dict(self.special_tokens),
            "tools": None,
            "documents": None,
            **(variables or {}),
            "messages": [{key: value for key, value in message.items() if value is not None} for message in messages],
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return render(_compiled(self.source), everything)
        except Exception as error:  # A template is a program, and can fail in any of Python's ways.
            cause = str(error)[:500].rstrip(".") or type(error).__name__
            raise KvportError(f"The chat template failed: {cause}. Change the messages, or give plain text.") from error

    def sample(self, messages: list[dict[str, Any]], add_generation_prompt: bool = False, /, **variables: Any) -> str:
        """Render messages to see how the template writes them. Return an empty text where it refuses them."""
        try:
            return self.render(messages, add_generation_prompt, variables)
        except KvportError:
            return ""


def _shaped(message: dict[str, Any], roles_in_parts: Collection[str]) -> dict[str, Any]:
    if message.get("role") in roles_in_parts and isinstance(text := message.get("content"), str):
        return message | {"content": [{"type": "text", "text": text}]}
    return message


@lru_cache(maxsize=8)
def _roles_in_parts(template: ChatTemplate) -> frozenset[str]:
    """Find the roles whose text the template shows only if it is a list of parts, as vision-language models' do."""

    def shows(messages: list[dict[str, Any]], roles: Collection[str]) -> bool:
        try:
            text = template._render([_shaped(message, roles) for message in messages], False)
        except KvportError:
            return False
        return ANSWER in text and not re.search(f"""["']text["']: ["']{ANSWER}""", text)  # Not the list, printed.

    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    samples: dict[str, list[dict[str, Any]]] = {
        "user": [{"role": "user", "content": ANSWER}],
        "system": [{"role": "system", "content": ANSWER}, ASKED],
        "assistant": [ASKED, {"role": "assistant", "content": ANSWER}],
        "tool": [ASKED, calling, {"role": "tool", "content": ANSWER, "name": "f", "tool_call_id": call["id"]}],
    }
    roles: frozenset[str] = frozenset()
    for role, messages in samples.items():
        if shows(messages, roles):
            continue
        if shows(messages, roles | {role}):
            roles |= {role}
        elif role == "user":
            break
    return roles


def shared_start(one: str, other: str) -> str:
    """Return the characters that both texts begin with."""
    return one[: next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))]


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    environment = BoundedEnvironment(
        {"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment.bounded_template(source)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Write JSON as transformers does. jinja2's own filter escapes for HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)
