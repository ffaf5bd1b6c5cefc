"""A conversation as the text that a chat model was trained on, rendered as transformers renders it."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from kvport.errors import KvportError
from kvport.format.manifest import Manifest
from kvport.text.sandbox import BoundedEnvironment, render


def render_chat(info: Manifest, messages: list[dict[str, Any]], add_generation_prompt: bool = True) -> str:
    """The text holds the model's special tokens already, so encode it with `add_special_tokens=False`."""
    if info.chat_template is None:
        raise KvportError(
            "This model has no chat template. Give it plain text, or export it again with a --tokenizer that has one."
        )
    variables = {
        **info.special_tokens,
        "messages": [{key: value for key, value in message.items() if value is not None} for message in messages],
        "add_generation_prompt": add_generation_prompt,
        "tools": None,
        "documents": None,
    }
    try:
        return render(_compiled(info.chat_template), variables)
    except Exception as error:  # A template is a program, and can fail in any of Python's ways.
        cause = str(error)[:500].rstrip(".") or type(error).__name__
        raise KvportError(f"The chat template failed: {cause}. Change the messages, or give plain text.") from error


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
    """jinja2's own filter escapes for HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)
