"""Computes the log-probabilities of given tokens, a few positions at a time, for a text of any length."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from kvport.decode.sampling import LogitsError, Scores, score
from kvport_common.errors import KvportError

if TYPE_CHECKING:
    from kvport.cache.base import Cache, Slot

SCORED_CHUNK = 128
"""The most positions whose logits are held at once, for a model with a cache."""
DEFAULT_WINDOW = 2048


def score_next(cache: Cache, slot: Slot, tokens: list[int], first: int, top: int = 0) -> list[Scores]:
    """Score one or more of `tokens`, from number `first` on, and append those before them to the slot.

    The slot must hold fewer than `first` of the tokens.
    """
    info = cache.manifest
    if not info.findings.incremental:  # A position's logits would see the token that they are to predict.
        count = 1
    else:  # Without a cache, every pass starts from the first token.
        count = min(len(tokens) - first, SCORED_CHUNK if info.cached else len(tokens))
    (logits,) = cache.extend([slot], [tokens[len(slot.tokens) : first - 1 + count]], count)
    scores = [score(own, token, top) for own, token in zip(logits, tokens[first : first + count], strict=True)]
    if any(math.isnan(own.chosen) for own in scores):
        raise LogitsError
    return scores


class ScoringWindows(NamedTuple):
    """The overlapping windows in which a long text is scored, as in transformers' guide to perplexity.

    With a size of 4 and a stride of 2, the tokens in capitals are scored. If the text opens with start tokens, as on
    the right, they stand in for the first tokens of every later window.

        a B C D            ^ B C D
            c d E F            ^ d E F
                e f G              ^ f G
    """

    size: int
    stride: int
    start_length: int = 0
    """How many of the text's first tokens are start tokens."""

    @classmethod
    def within(cls, context: int, size: int | None, stride: int | None, start_length: int = 0) -> ScoringWindows:
        """Check a size and a stride against a model's context, and fill in those that are None."""
        size = min(context, DEFAULT_WINDOW) if size is None else size
        if not isinstance(size, int) or not 2 <= size <= context:
            raise KvportError(f"The window cannot be {size!r}: give 2 to {context:,} tokens, this model's context.")
        stride = size // 2 if stride is None else stride
        if not isinstance(stride, int) or not 1 <= stride <= size:
            raise KvportError(f"The stride cannot be {stride!r}: give 1 to {size:,} tokens, the window.")
        return cls(size, stride, min(start_length, size - 1))

    def logprobs(self, cache: Cache, tokens: Iterable[int]) -> Iterator[tuple[int, float | None]]:
        """Yield each token with its log-probability, which is None where its window has nothing before it."""
        unread = iter(tokens)
        window: list[int] = []
        while new := list(islice(unread, self.size - len(window))):
            first, window = len(window), window + new
            if not first:
                first = 1
                yield window[0], None
            slot = cache.add()
            while first < len(window):
                for scores in score_next(cache, slot, window, first):
                    yield window[first], scores.chosen
                    first += 1
            cache.remove(slot)
            window = window[: self.start_length] + window[self.start_length + self.stride :]
