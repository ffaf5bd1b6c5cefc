"""Turns a caller's prompt, be it text, token ids or messages, into the ids that the model reads."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from kvport.cache.prefixes import common_length
from kvport.format.manifest import Manifest
from kvport.settings import Overflow, Settings
from kvport.text.answer import AnswerForm
from kvport.text.chat.messages import ChatPrompt, template_messages
from kvport.text.tokenizers.long_text import encode_in_pieces
from kvport_common.errors import KvportError

if TYPE_CHECKING:
    from kvport.text.tokenizers import Tokenizer

Prompt = str | Iterable[int]

_CUT_ALLOWANCE = 256  # Tokens. A word that is cut short may take more than it does whole.
_ENCODED_WHOLE = 1 << 20  # Characters. A tokenizer takes over a hundred bytes for each while it works.
_PIECE = 1 << 16


class PromptTooLongError(KvportError):
    """A prompt does not fit the context. `length` is written for a person, such as "more than 1,000"."""

    def __init__(self, length: str, context: int) -> None:
        self.fact = f"The prompt has {length} tokens and this model holds {context:,}."
        super().__init__(f"{self.fact} Shorten it, or set overflow to slide or shift to use only its end.")
        self._given = length, context

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), self._given  # So that it can leave a worker of a process pool.


class EncodedPrompt(NamedTuple):
    """A prompt's ids, with all that it decides about its answer."""

    ids: list[int]
    settings: Settings
    """The caller's settings. A chat adds what ends a turn, and the grammar of its tool calls."""
    form: AnswerForm = AnswerForm()


def encode_prompt(
    prompt: Prompt | ChatPrompt, settings: Settings, tokenizer: Tokenizer, info: Manifest
) -> EncodedPrompt:
    """Encode any kind of prompt. Every interface gets its ids here, so they all show the model the same."""
    if isinstance(prompt, ChatPrompt):
        chat = _encode_chat(prompt, settings, tokenizer, info)
        return chat._replace(ids=prompt_ids(chat.ids, tokenizer, info, settings.overflow))
    return EncodedPrompt(prompt_ids(prompt, tokenizer, info, settings.overflow), settings, AnswerForm.of(settings))


def checked_ids(ids: Iterable[int], vocab_size: int) -> list[int]:
    """Return the ids as a list of ints, and refuse any that is outside the vocabulary."""
    try:
        checked = [operator.index(token) for token in ids]
    except TypeError:
        raise KvportError(f"Expected a flat list of token ids, and got {reprlib.repr(ids)}.") from None
    for token in checked:
        if not 0 <= token < vocab_size:
            raise KvportError(f"Token id {token} is out of range: this model's ids run from 0 to {vocab_size - 1}.")
    return checked


def prompt_ids(prompt: Prompt, tokenizer: Tokenizer, info: Manifest, overflow: Overflow | None = None) -> list[int]:
    """Encode a plain prompt, and check its ids against the vocabulary and, if `overflow` is stop, the context."""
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
    """Encode a text with its start token. One that spells the start token itself gets no second."""
    prefix = tokenizer.prefix_ids
    if len(text) <= _ENCODED_WHOLE:
        ids = tokenizer.encode(text)
    else:
        ids = [*prefix, *_bare_ids(text, tokenizer), *tokenizer.encode("")[len(prefix) :]]
    return ids[len(prefix) :] if ids[: 2 * len(prefix)] == 2 * prefix else ids


def _bare_ids(text: str, tokenizer: Tokenizer) -> list[int]:
    """Encode a text of any length, without the tokens that the tokenizer adds to every text."""
    if len(text) <= _ENCODED_WHOLE:
        return tokenizer.encode(text, add_special_tokens=False)
    return list(encode_in_pieces((text[start : start + _PIECE] for start in range(0, len(text), _PIECE)), tokenizer))


def _encode_chat(chat: ChatPrompt, settings: Settings, tokenizer: Tokenizer, info: Manifest) -> EncodedPrompt:
    """Render and encode messages. Where a user's or a tool's message spells a special token, that stays text."""
    from kvport.text.chat.markers import stopping_at_turn_end, turn_marks
    from kvport.text.chat.messages import ToolOffer
    from kvport.text.chat.rendering import render_chat
    from kvport.text.chat.template import ChatTemplate  # Plain prompts do not wait for Jinja's import.
    from kvport.text.tools.plan import plan_answer

    turns, settings = turn_marks(tokenizer, info), stopping_at_turn_end(settings, tokenizer, info)
    offer = chat.tools or ToolOffer()
    plan = plan_answer(
        template_messages(chat.messages), settings, tokenizer, info, offer, reasoning=chat.split_thinking
    )
    markers, messages = turns.markers, turns.hide_markers(plan.messages)
    text = render_chat(ChatTemplate.of(info), messages, chat.add_generation_prompt, plan.variables) + plan.answer_start
    if settings.overflow == "stop":
        _refuse_if_far_too_long(markers.reveal(text), tokenizer, info.context_length)
    parts = [part if isinstance(part, int) else markers.reveal(part) for part in markers.split(text)]
    if markers.reveal(text) == text:
        ids = _bare_ids(text, tokenizer)
        # A tokenizer that normalizes text first may find a marker in another spelling, such as in capitals.
        if sum(token in markers.ids for token in ids) <= len(parts) // 2:
            return EncodedPrompt(ids, plan.settings, plan.form)
    return EncodedPrompt(tokenizer.encode_parts(parts, markers.ids), plan.settings, plan.form)


def _refuse_if_far_too_long(text: str, tokenizer: Tokenizer, context: int) -> None:
    """Judge by ever longer starts of the text, so that a refusal costs about as much as a prompt that fits."""
    end = max(8 * context, 1 << 15)
    while 2 * end < len(text):
        count = len(tokenizer.encode(text[:end])) - _CUT_ALLOWANCE
        if count > context:
            raise PromptTooLongError(f"more than {count:,}", context)
        end *= 2


def start_length(ids: list[int], tokenizer: Tokenizer, info: Manifest) -> int:
    """Count the start tokens at the front of `ids`. A newline that only stands in for an empty prompt is none."""
    if tokenizer.size is None:
        return common_length(ids, info.start_ids)
    special = [token for token in info.start_ids if token in tokenizer.special_ids]
    return max(common_length(ids, special), common_length(ids, tokenizer.prefix_ids))


def last_ids(ids: list[int], count: int, tokenizer: Tokenizer, info: Manifest) -> list[int]:
    """Cut `ids` to at most `count`: the start tokens, and then the latest."""
    if len(ids) <= count:
        return ids
    start = min(start_length(ids, tokenizer, info), count - 1)
    return ids[:start] + ids[start - count :]
