"""From what a caller gives as a prompt to a generation that is ready to run."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvport.errors import KvportError
from kvport.generation import Generation
from kvport.manifest import Manifest
from kvport.sequence import Sequence
from kvport.settings import Settings

if TYPE_CHECKING:
    from kvport.tokenizers import Tokenizer

Prompt = str | Iterable[int]


@dataclass(frozen=True)
class Messages:
    """A prompt that the model's chat template makes of messages."""

    messages: list[dict[str, str]]


def checked_ids(ids: Iterable[int], vocab_size: int) -> list[int]:
    try:
        checked = [operator.index(token) for token in ids]
    except TypeError:
        raise KvportError(f"Expected a flat list of token ids, and got {reprlib.repr(ids)}.") from None
    for token in checked:
        if not 0 <= token < vocab_size:
            raise KvportError(f"Token id {token} is out of range: this model's ids run from 0 to {vocab_size - 1}.")
    return checked


def prompt_ids(prompt: Prompt | Messages, tokenizer: Tokenizer, info: Manifest) -> list[int]:
    if isinstance(prompt, Messages):
        from kvport.chat_template import render_chat

        prompt = tokenizer.encode(render_chat(info, prompt.messages), add_special_tokens=False)
    if isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Iterable):
        raise KvportError(f"A prompt is a str or a list of token ids, not {reprlib.repr(prompt)}.")
    ids = checked_ids(tokenizer.encode(prompt) if isinstance(prompt, str) else prompt, info.vocab_size)
    if not ids and not info.start_ids:
        raise KvportError("The prompt is empty, and this model has no start token. Give it at least one token.")
    return ids or checked_ids(info.start_ids, info.vocab_size)


def prepare(
    ids: list[int],
    settings: Settings,
    tokenizer: Tokenizer,
    info: Manifest,
    *,
    index: int = 0,
    top: int | None = None,
    reuse: bool = False,
) -> Generation:
    schema = None
    if settings.json_schema is not None:
        from kvport.schema import SchemaProcessor

        schema = SchemaProcessor(tokenizer, settings.json_schema, info.eos_ids, info.vocab_size)
    return Generation(Sequence(info, ids, settings, schema=schema, top=top, reuse=reuse), tokenizer, index)
