"""Turn-taking with a model. The cache is kept between turns, so each turn reads only its new tokens."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from kvport.errors import KvportError
from kvport.settings import Settings
from kvport.text.prompts import Messages, prompt_ids

if TYPE_CHECKING:
    from kvport.model import Model
    from kvport.text.generation import Event

Message = dict[str, str]


def converse(model: Model, system: str | None = None, **settings: Any) -> Conversation:
    """A chat if the model has a chat template, and otherwise one text that both sides add to."""
    if model.info.chat_template is not None:
        return Chat(model, system, settings)
    if system is not None:
        raise KvportError("A system message needs a chat template, and this model has none. Make it the first prompt.")
    return Continuation(model, settings)


def chat_ids(model: Model, messages: list[Message], system: str | None = None) -> list[int]:
    """The prompt that asks for the assistant's next message."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    return prompt_ids(Messages(opening + messages), model.tokenizer, model.info)


class Conversation(ABC):
    """For one thread at a time."""

    def __init__(self, model: Model, settings: dict[str, Any]) -> None:
        self._model = model
        self._settings = Settings.resolve(model.info.defaults, **settings)
        context = model.info.context_length
        self._room = context - min(self._settings.max_new_tokens, context // 2)  # The rest is for the reply.
        self.forgot = False
        """Whether the latest turn pushed older ones out of the context."""

    def reply(self, text: str) -> Generator[Event, None, None]:
        """The answer's events. One that is cut short is remembered as far as it got; a refused turn, not at all."""
        prompt = self._prompt(text)
        seen: list[Event] = []
        try:
            with closing(self._model.events([prompt], reuse=True, **dict(self._settings))) as events:
                for event in events:
                    seen.append(event)
                    yield event
        finally:
            if seen:
                self._remember(seen)

    @abstractmethod
    def reset(self) -> None:
        """Forget every turn."""

    @abstractmethod
    def _prompt(self, text: str) -> list[int]: ...

    @abstractmethod
    def _remember(self, events: list[Event]) -> None:
        """Make the latest prompt and its answer the history."""


class Chat(Conversation):
    def __init__(self, model: Model, system: str | None, settings: dict[str, Any]) -> None:
        super().__init__(model, settings)
        self._system = system
        self._asked: list[Message] = []
        self.messages: list[Message] = []

    def reset(self) -> None:
        self.messages = []

    def _prompt(self, text: str) -> list[int]:
        self._asked = [*self.messages, {"role": "user", "content": text}]
        while len(ids := chat_ids(self._model, self._asked, self._system)) > self._room and len(self._asked) > 1:
            del self._asked[:2]
        self.forgot = len(self._asked) <= len(self.messages)
        return ids

    def _remember(self, events: list[Event]) -> None:
        self.messages = [*self._asked, {"role": "assistant", "content": "".join(event.text for event in events)}]


class Continuation(Conversation):
    def __init__(self, model: Model, settings: dict[str, Any]) -> None:
        super().__init__(model, settings)
        if self._settings.overflow == "slide":  # It makes its own room, token by token.
            self._room = model.info.context_length
        self._asked: list[int] = []
        self.token_ids: list[int] = []

    def reset(self) -> None:
        self.token_ids = []

    def _prompt(self, text: str) -> list[int]:
        tokenizer = self._model.tokenizer
        if self.token_ids:
            new = tokenizer.encode(text, add_special_tokens=False)
        else:
            new = prompt_ids(text, tokenizer, self._model.info)
        self._asked = (self.token_ids + new)[-max(self._room, len(new)) :]
        self.forgot = len(self._asked) < len(self.token_ids) + len(new)
        return self._asked

    def _remember(self, events: list[Event]) -> None:
        self.token_ids = self._asked + [event.token_id for event in events if event.token_id is not None]
