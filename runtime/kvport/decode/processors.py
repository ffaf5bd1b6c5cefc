"""Defines the logits processors, which apply the settings that change logits according to the tokens so far."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Protocol

import numpy as np

from kvport.settings import Settings


class Processor(Protocol):
    """Changes one sequence's logits before each of its tokens is sampled."""

    def mask(self, logits: np.ndarray) -> None:
        """Change the logits of the next token, in place."""

    def accept(self, token: int, /) -> None:
        """Take note of the token that was sampled."""


ProcessorFactory = Callable[[list[int]], Processor]
"""Makes the processor of one sequence, given its prompt."""


def processors_for(settings: Settings, end_ids: Collection[int]) -> Iterator[ProcessorFactory]:
    """Yield a factory for each processor that the settings ask for, in the order in which they apply.

    Long lists become arrays and tables here, once, and all sequences of a request share them.
    """
    if settings.repetition_penalty != 1 or settings.presence_penalty or settings.frequency_penalty:
        yield partial(Penalties, settings)
    if settings.logit_bias:
        yield partial(Bias, _array(settings.logit_bias), np.array(list(settings.logit_bias.values()), np.float32))
    if settings.suppress_tokens:
        yield partial(Suppression, _array(settings.suppress_tokens), settings.max_new_tokens)
    if settings.min_new_tokens:
        yield partial(Suppression, _array(end_ids), settings.min_new_tokens)
    if settings.bad_words_ids:
        # As in transformers, an end token alone is never a bad word.
        yield partial(
            BadWords, Words(word for word in settings.bad_words_ids if len(word) > 1 or word[0] not in end_ids)
        )
    if settings.no_repeat_ngram_size:
        yield partial(NoRepeats, settings.no_repeat_ngram_size)


class Penalties:
    """Applies the repetition, presence and frequency penalties.

    Repetition counts the prompt too, as in transformers. Presence and frequency count only the output, as at OpenAI.
    """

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
    """Adds a fixed offset to the logits of some tokens."""

    def __init__(self, ids: np.ndarray, offsets: np.ndarray, prompt: list[int]) -> None:
        self._ids = ids
        self._offsets = offsets

    def mask(self, logits: np.ndarray) -> None:
        logits[self._ids] += self._offsets

    def accept(self, token: int) -> None:
        pass


class Suppression:
    """Bans some tokens until `count` have been generated."""

    def __init__(self, ids: np.ndarray, count: int, prompt: list[int]) -> None:
        self._ids = ids
        self._remaining = count

    def mask(self, logits: np.ndarray) -> None:
        if self._remaining > 0:
            _ban(logits, self._ids)

    def accept(self, token: int) -> None:
        self._remaining -= 1


class Words:
    """Runs of tokens, indexed by all but their last token."""

    def __init__(self, words: Iterable[tuple[int, ...]] = ()) -> None:
        self._endings: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        self._lengths: set[int] = set()
        for word in words:
            self.add(word)

    def add(self, word: tuple[int, ...]) -> None:
        """Add a word of one or more tokens."""
        self._endings[word[:-1]].add(word[-1])
        self._lengths.add(len(word) - 1)

    def completions(self, tokens: list[int]) -> Iterator[int]:
        """Yield each token that would complete a word if it came after `tokens`."""
        for length in self._lengths:
            yield from self._endings.get(tuple(tokens[-length:]) if length else (), ())


class BadWords:
    """Bans the last token of each word wherever the text, prompt included, ends with the rest of it."""

    def __init__(self, words: Words, prompt: list[int]) -> None:
        self._words = words
        self._tokens = list(prompt)

    def mask(self, logits: np.ndarray) -> None:
        _ban(logits, _array(self._words.completions(self._tokens)))

    def accept(self, token: int) -> None:
        self._tokens.append(token)


class NoRepeats(BadWords):
    """Bans each n-gram of `size` tokens once it has occurred."""

    def __init__(self, size: int, prompt: list[int]) -> None:
        super().__init__(Words(), [])
        self._size = size
        for token in prompt:
            self.accept(token)

    def accept(self, token: int) -> None:
        super().accept(token)
        if len(self._tokens) >= self._size:
            self._words.add(tuple(self._tokens[-self._size :]))


def _array(ids: Iterable[int]) -> np.ndarray:
    return np.fromiter(ids, np.intp)


def _ban(logits: np.ndarray, ids: np.ndarray) -> None:
    """Rule out the ids. A generation config may name ids of a padded head, which are never sampled anyway."""
    logits[ids[ids < len(logits)]] = -np.inf
