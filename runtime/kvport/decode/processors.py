"""The settings that change logits according to the tokens so far."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Protocol

import numpy as np

from kvport.settings import Settings


class Processor(Protocol):
    def mask(self, logits: np.ndarray) -> np.ndarray | None:
        """May write to `logits`."""

    def accept(self, token: int, /) -> None: ...


def processors_for(settings: Settings, prompt: list[int], end_ids: Collection[int]) -> Iterator[Processor]:
    """Only those that the settings ask for, in the order in which they apply."""
    if settings.repetition_penalty != 1 or settings.presence_penalty or settings.frequency_penalty:
        yield Penalties(settings, prompt)
    if settings.logit_bias:
        yield Bias(settings.logit_bias)
    if settings.suppress_tokens:
        yield Suppression(settings.suppress_tokens, settings.max_new_tokens)
    if settings.min_new_tokens:
        yield Suppression(end_ids, settings.min_new_tokens)
    if settings.bad_words_ids:
        # As in transformers, an end token alone is never a bad word.
        yield BadWords((word for word in settings.bad_words_ids if len(word) > 1 or word[0] not in end_ids), prompt)
    if settings.no_repeat_ngram_size:
        yield NoRepeats(settings.no_repeat_ngram_size, prompt)


class Penalties:
    """Repetition counts the prompt too, as in transformers. Presence and frequency count output only, as at OpenAI."""

    def __init__(self, settings: Settings, prompt: list[int]) -> None:
        self._settings = settings
        self._indices = {token: index for index, token in enumerate(dict.fromkeys(prompt))}
        self._ids = np.array(list(self._indices), np.intp)
        self._offsets = np.zeros(len(self._ids), np.float32)
        self._generated: set[int] = set()

    def mask(self, logits: np.ndarray) -> None:
        seen, penalty = logits[self._ids], self._settings.repetition_penalty
        logits[self._ids] = np.where(seen > 0, seen / penalty, seen * penalty) - self._offsets

    def accept(self, token: int) -> None:
        index = self._indices.setdefault(token, len(self._indices))
        if index == len(self._ids):
            self._ids = np.append(self._ids, token)
            self._offsets = np.append(self._offsets, np.float32(0))
        if token not in self._generated:
            self._generated.add(token)
            self._offsets[index] += self._settings.presence_penalty
        self._offsets[index] += self._settings.frequency_penalty


class Bias:
    def __init__(self, bias: Mapping[int, float]) -> None:
        self._ids = np.array(list(bias), np.intp)
        self._offsets = np.array(list(bias.values()), np.float32)

    def mask(self, logits: np.ndarray) -> None:
        logits[self._ids] += self._offsets

    def accept(self, token: int) -> None:
        pass


class Suppression:
    """Bans some tokens for the first `steps` steps."""

    def __init__(self, ids: Iterable[int], steps: int) -> None:
        self._ids = np.array(list(ids), np.intp)
        self._steps = steps

    def mask(self, logits: np.ndarray) -> None:
        if self._steps > 0:
            _ban(logits, self._ids)

    def accept(self, token: int) -> None:
        self._steps -= 1


class BadWords:
    """Bans the last token of each word wherever the text, prompt included, ends with the rest of it."""

    def __init__(self, words: Iterable[tuple[int, ...]], prompt: list[int]) -> None:
        self._tokens = list(prompt)
        self._endings: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        self._lengths: set[int] = set()
        for word in words:
            self._add(word)

    def _add(self, word: tuple[int, ...]) -> None:
        self._endings[word[:-1]].add(word[-1])
        self._lengths.add(len(word) - 1)

    def mask(self, logits: np.ndarray) -> None:
        for length in self._lengths:
            if ids := self._endings.get(tuple(self._tokens[-length:]) if length else ()):
                _ban(logits, np.fromiter(ids, np.intp))

    def accept(self, token: int) -> None:
        self._tokens.append(token)


class NoRepeats(BadWords):
    """Each run of `size` tokens becomes a bad word once it has occurred."""

    def __init__(self, size: int, prompt: list[int]) -> None:
        super().__init__((), [])
        self._size = size
        for token in prompt:
            self.accept(token)

    def accept(self, token: int) -> None:
        super().accept(token)
        if len(self._tokens) >= self._size:
            self._add(tuple(self._tokens[-self._size :]))


def _ban(logits: np.ndarray, ids: np.ndarray) -> None:
    """A generation config may name the ids of a padded head, which are never drawn anyway."""
    logits[ids[ids < len(logits)]] = -np.inf
