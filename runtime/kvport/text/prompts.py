"""From what a caller gives as a prompt to a generation that is ready to run."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kvport.cache.prefixes import common_length
from kvport.decode.sequence import Sequence
from kvport.errors import KvportError
from kvport.format.manifest import Manifest
from kvport.settings import Overflow, Settings
from kvport.text.generation import Generation

if TYPE_CHECKING:
    from kvport.text.constraint import GrammarConstraint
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

    messages: list[dict[str, Any]]
    variables: Mapping[str, Any] = field(default_factory=dict)
    answer_start: str = ""
    asking: bool = True
    """Whether it ends by opening the assistant's turn."""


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
    if isinstance(prompt, Messages):
        prompt = chat_ids(prompt, tokenizer, info, overflow)
    if isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Iterable):
        raise KvportError(f"A prompt is a str or a list of token ids, not {reprlib.repr(prompt)}.")
    if isinstance(prompt, str):
        if overflow == "stop":
            _refuse_if_far_too_long(prompt, tokenizer, info.context_length)
        prompt = text_ids(prompt, tokenizer)
    ids = checked_ids(prompt, info.vocab_size)
    if overflow == "stop" and len(ids) > info.context_length:
        raise PromptTooLongError(f"{len(ids):,}", info.context_length)
    if not ids and not info.start_ids:
        raise KvportError("The prompt is empty, and this model has no start token. Give it at least one token.")
    return ids or checked_ids(info.start_ids, info.vocab_size)


def text_ids(text: str, tokenizer: Tokenizer) -> list[int]:
    """A text that spells its own start token gets no second one."""
    ids = tokenizer.encode(text)
    prefix = tokenizer.prefix_ids
    return ids[len(prefix) :] if ids[: 2 * len(prefix)] == 2 * prefix else ids


def chat_ids(chat: Messages, tokenizer: Tokenizer, info: Manifest, overflow: Overflow | None = None) -> list[int]:
    """Where a user's or a tool's message spells a special token, that stays text."""
    from kvport.text.chat_template import ChatTemplate
    from kvport.text.turns import turns_of

    turns = turns_of(tokenizer, info)
    markers, messages = turns.markers, turns.hide_markers(chat.messages)
    text = ChatTemplate.of(info).render(messages, chat.asking, chat.variables) + chat.answer_start
    if overflow == "stop":
        _refuse_if_far_too_long(markers.reveal(text), tokenizer, info.context_length)
    parts = [part if isinstance(part, int) else markers.reveal(part) for part in markers.split(text)]
    if markers.reveal(text) == text:
        ids = tokenizer.encode(text, add_special_tokens=False)
        # A tokenizer that normalizes text first may find a marker in another spelling, such as in capitals.
        if sum(token in markers.ids for token in ids) <= len(parts) // 2:
            return ids
    return tokenizer.encode_parts(parts, markers.ids)


def settings_for(prompt: Prompt | Messages, settings: Settings, tokenizer: Tokenizer, info: Manifest) -> Settings:
    """The answer to messages also ends where the template ends a turn."""
    if not isinstance(prompt, Messages):
        return settings
    from kvport.text.turns import ending_turns

    return ending_turns(settings, tokenizer, info)


def constraint_for(settings: Settings, tokenizer: Tokenizer, info: Manifest) -> GrammarConstraint | None:
    if not settings.constrained:
        return None
    from kvport.text.constraint import GrammarConstraint
    from kvport.text.grammars import grammar_of

    end_ids = [*info.eos_ids, *settings.stop_token_ids]
    return GrammarConstraint(tokenizer, grammar_of(settings), end_ids, info.vocab_size)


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
    return max(common_length(ids, special), common_length(ids, tokenizer.prefix_ids))


def last_ids(ids: list[int], count: int, tokenizer: Tokenizer, info: Manifest) -> list[int]:
    """At most `count` of `ids`: the start tokens, and then the latest."""
    if len(ids) <= count:
        return ids
    start = min(start_length(ids, tokenizer, info), count - 1)
    return ids[:start] + ids[start - count :]


def prepare(
    ids: list[int],
    settings: Settings,
    tokenizer: Tokenizer,
    info: Manifest,
    *,
    index: int = 0,
    top: int | None = None,
    reuse: bool = False,
    constraint: GrammarConstraint | None = None,
    score_prompt: bool = False,
) -> Generation:
    """`constraint` is the settings' own, from a caller that compiled it once for many generations."""
    checked_ids(settings.logit_bias, info.vocab_size)
    if score_prompt and len(ids) > info.context_length:
        raise PromptTooLongError(f"{len(ids):,}", info.context_length)
    schema = constraint.fork() if constraint else constraint_for(settings, tokenizer, info)
    start = start_length(ids, tokenizer, info) if settings.overflow == "shift" else 0
    sequence = Sequence(
        info, ids, settings, schema=schema, top=top, reuse=reuse, score_prompt=score_prompt, start_length=start
    )
    return Generation(sequence, tokenizer, index)
