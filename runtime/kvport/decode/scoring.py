"""The log-probabilities of tokens that are given, a few positions at a time."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from kvport.decode.sampling import LogitsError, Scores, score

if TYPE_CHECKING:
    from kvport.cache.base import Cache, Slot

SCORED_CHUNK = 128
"""The most positions whose logits are held at once, for a model with a cache."""


def score_next(cache: Cache, slot: Slot, tokens: list[int], first: int, top: int = 0) -> list[Scores]:
    """The scores of one or more of `tokens`, from number `first` on. The slot must end before `first - 1`."""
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
