"""From what a caller gives as a prompt to a generation that is ready to run."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvport.cache.prefixes import common_length
from kvport.decode.sequence import Sequence
from kvport.errors import KvportError
from kvport.format.manifest import Manifest
from kvport.settings import Overflow, Settings
from kvport.text.generation import Generation

if TYPE_CHECKING:
    from kvport.text.tokenizers import Tokenizer

Prompt = str | Iterable[int]

_CUT_ALLOWANCE = 256  # Tokens. A word that is cut short may take more than it does whole.


class PromptTooLongError(KvportError):
    """Its arguments are the prompt's length, in words for a person, and the context's."""

    @property
    def fact(self) -> str:
        return f"The prompt has {self.args[0]} tokens and this model holds {self.args[1]:,}."

    def __str__(self) -> str:
        return f"{self.fact} Shorten it, or set overflow to slide or shift to use only its end."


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


def prompt_ids(
    prompt: Prompt | Messages, tokenizer: Tokenizer, info: Manifest, overflow: Overflow | None = None
) -> list[int]:
    """The ids, checked against the vocabulary and, where `overflow` is stop, against the context."""
    is_chat = isinstance(prompt, Messages)
    if isinstance(prompt, Messages):
        from kvport.text.chat_template import render_chat

        prompt = render_chat(info, prompt.messages)
    if isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Iterable):
        raise KvportError(f"A prompt is a str or a list of token ids, not {reprlib.repr(prompt)}.")
    if isinstance(prompt, str):
        if overflow == "stop":
            _refuse_if_far_too_long(prompt, tokenizer, info.context_length)
        prompt = tokenizer.encode(prompt, add_special_tokens=not is_chat)
    ids = checked_ids(prompt, info.vocab_size)
    if overflow == "stop" and len(ids) > info.context_length:
        raise PromptTooLongError(f"{len(ids):,}", info.context_length)
    if not ids and not info.start_ids:
        raise KvportError("The prompt is empty, and this model has no start token. Give it at least one token.")
    return ids or checked_ids(info.start_ids, info.vocab_size)


def _refuse_if_far_too_long(text: str, tokenizer: Tokenizer, context: int) -> None:
    """Judge by ever longer starts of the text, so that a refusal costs about as much as a prompt that fits."""
    end = max(8 * context, 1 << 15)
    while 2 * end < len(text):
        count = len(tokenizer.encode(text[:end])) - _CUT_ALLOWANCE
        if count > context:
            raise PromptTooLongError(f"more than {count:,}", context)
        end *= 2


def start_length(ids: list[int], tokenizer: Tokenizer, info: Manifest) -> int:
    """How many of `ids` are start tokens. A newline that only stands in for an empty prompt is none."""
    if tokenizer.size is None:
        return common_length(ids, info.start_ids)
    special = [token for token in info.start_ids if token in tokenizer.special_ids]
    return max(common_length(ids, special), common_length(ids, tokenizer.encode("")))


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
        from kvport.text.schema import SchemaProcessor

        schema = SchemaProcessor(tokenizer, settings.json_schema, info.eos_ids, info.vocab_size)
    start = start_length(ids, tokenizer, info) if settings.overflow == "shift" else 0
    sequence = Sequence(info, ids, settings, schema=schema, top=top, reuse=reuse, start_length=start)
    return Generation(sequence, tokenizer, index)
