"""Holds conversations with a model. The cache is kept between turns, so each turn prefills only its new tokens."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kvport.settings import Settings
from kvport.text.chat.messages import ChatPrompt
from kvport.text.prompts import EncodedPrompt, Prompt, PromptTooLongError, encode_prompt, last_ids, start_length
from kvport_common.errors import KvportError

if TYPE_CHECKING:
    from kvport.model import Model
    from kvport.text.generation import Event

_FORGOT = "The context is full, so the oldest text was forgotten."


def converse(model: Model, system: str | None = None, **settings: Any) -> Conversation:
    """Start a chat if the model has a chat template, and otherwise one text that both sides add to."""
    if model.info.chat_template is not None:
        return Chat(model, system, settings)
    if system is not None:
        raise KvportError("A system message needs a chat template, and this model has none. Make it the first prompt.")
    return Continuation(model, settings)


def chat_prompt(messages: list[dict[str, str]], system: str | None) -> ChatPrompt:
    """Make the prompt that asks for the assistant's next message."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    return ChatPrompt.read(opening + messages)


class Conversation(ABC):
    """Keeps the history of turns, and drops the oldest once the context is full. It is for one thread at a time."""

    def __init__(self, model: Model, settings: dict[str, Any]) -> None:
        self._model = model
        self._settings = Settings.resolve(model.info.defaults, **settings)
        context = model.info.context_length
        self._room = context - min(self._settings.max_new_tokens, context // 2)  # The rest is for the reply.
        if self._settings.overflow == "continue":
            self._room = sys.maxsize
        self.forgot = False
        """Whether the latest turn pushed older ones out of the context."""

    def reply(self, text: str) -> Generator[Event, None, None]:
        """Add the user's turn, and yield the events of the model's answer.

        An answer that is cut short is remembered as far as it got. A turn that is refused is not remembered.
        """
        prompt = self._prompt(text)
        seen: list[Event] = []
        try:
            with closing(self._model.events_of([prompt], reuse=True)) as events:
                for event in events:
                    seen.append(_noting_forgetting(event, is_first=not seen) if self.forgot else event)
                    yield seen[-1]
        finally:
            if seen:
                self._remember(seen)

    @abstractmethod
    def reset(self) -> None:
        """Forget every turn."""

    @abstractmethod
    def _prompt(self, text: str) -> EncodedPrompt:
        """Encode the history and the new text, with room left for the answer."""

    @abstractmethod
    def _remember(self, events: list[Event]) -> None:
        """Make the latest prompt and its answer the history."""


class Chat(Conversation):
    """A conversation in messages, for a model with a chat template."""

    def __init__(self, model: Model, system: str | None, settings: dict[str, Any]) -> None:
        super().__init__(model, settings)
        self._system = system
        self._asked: list[dict[str, str]] = []
        self.messages: list[dict[str, str]] = []

    def reset(self) -> None:
        self.messages = []

    def _prompt(self, text: str) -> EncodedPrompt:
        self._asked = [*self.messages, {"role": "user", "content": text}]
        self.forgot = False
        while len(self._asked) > 1:
            with suppress(PromptTooLongError):
                if len((prompt := self._encoded()).ids) <= self._room:
                    return prompt
            del self._asked[:2]
            self.forgot = True
        return self._encoded()

    def _encoded(self) -> EncodedPrompt:
        return encode_prompt(
            chat_prompt(self._asked, self._system), self._settings, self._model.tokenizer, self._model.info
        )

    def _remember(self, events: list[Event]) -> None:
        self.messages = [*self._asked, {"role": "assistant", "content": "".join(event.text for event in events)}]


class Continuation(Conversation):
    """A conversation as one growing text, for a model without a chat template."""

    def __init__(self, model: Model, settings: dict[str, Any]) -> None:
        super().__init__(model, settings)
        if self._settings.overflow == "slide":  # It makes its own room, token by token.
            self._room = model.info.context_length
        self._asked: list[int] = []
        self.token_ids: list[int] = []

    def reset(self) -> None:
        self.token_ids = []

    def _prompt(self, text: str) -> EncodedPrompt:
        tokenizer, info = self._model.tokenizer, self._model.info
        new = tokenizer.encode_continuation(text) if self.token_ids else self._encoded(text).ids
        room = max(self._room, len(new) + start_length(self.token_ids, tokenizer, info))
        self._asked = last_ids(self.token_ids + new, room, tokenizer, info)
        self.forgot = len(self._asked) < len(self.token_ids) + len(new)
        return self._encoded(self._asked)

    def _encoded(self, prompt: Prompt) -> EncodedPrompt:
        return encode_prompt(prompt, self._settings, self._model.tokenizer, self._model.info)

    def _remember(self, events: list[Event]) -> None:
        self.token_ids = self._asked + [event.token_id for event in events if event.token_id is not None]


def _noting_forgetting(event: Event, *, is_first: bool) -> Event:
    """Add the notice that earlier turns were dropped to a reply's first event, and to its result."""
    if is_first:
        event = event._replace(notice=" ".join(filter(None, [_FORGOT, event.notice])))
    if event.result:
        event = event._replace(result=replace(event.result, notices=(_FORGOT, *event.result.notices)))
    return event
