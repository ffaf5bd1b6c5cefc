"""Scoring a text of any length in overlapping windows, as transformers' guide to perplexity does.

With a window of 4 and a stride of 2, the tokens in capitals are scored:

    a B C D
        c d E F
            e f G

If the text opens with start tokens, they stand in for the first tokens of every later window:

    ^ B C D
        ^ d E F
            ^ f G
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from kvport.decode.scoring import score_next
from kvport.errors import KvportError

if TYPE_CHECKING:
    from kvport.cache.base import Cache

DEFAULT_WINDOW = 2048


class Windows(NamedTuple):
    size: int
    stride: int
    start_length: int = 0
    """How many of the text's first tokens are start tokens."""

    @classmethod
    def within(cls, context: int, size: int | None, stride: int | None, start_length: int = 0) -> Windows:
        size = min(context, DEFAULT_WINDOW) if size is None else size
        if not isinstance(size, int) or not 2 <= size <= context:
            raise KvportError(f"The window cannot be {size!r}: give 2 to {context:,} tokens, this model's context.")
        stride = size // 2 if stride is None else stride
        if not isinstance(stride, int) or not 1 <= stride <= size:
            raise KvportError(f"The stride cannot be {stride!r}: give 1 to {size:,} tokens, the window.")
        return cls(size, stride, min(start_length, size - 1))

    def logprobs(self, cache: Cache, tokens: Iterable[int]) -> Iterator[tuple[int, float | None]]:
        """Each token with its log-probability, which is None where its window has nothing before it."""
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
