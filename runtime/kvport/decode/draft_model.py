"""Runs a faster model that proposes the draft tokens for speculative decoding."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kvport.cache.base import Cache
from kvport.cache.prefixes import common_length
from kvport.format.manifest import Manifest
from kvport_common.errors import KvportError

_RECENT = 32  # More than the draft tokens of one round, so all before these is settled.


class DraftModel:
    """Follows one sequence at a time, in a cache of its own."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._slot = cache.add()

    def room(self, length: int) -> float:
        """Return how many draft tokens its context allows after `length` tokens."""
        return self._cache.manifest.max_length + 1 - length

    def follow(self, tokens: list[int]) -> int:
        """Trim its cache to a prefix of `tokens`, and return how many of them it still has to compute."""
        held = self._slot.tokens
        settled = max(len(held) - _RECENT, 0)
        if held[:settled] != tokens[:settled]:
            settled = 0
        shared = min(settled + common_length(held[settled:], tokens[settled:]), len(tokens) - 1)
        self._cache.trim(self._slot, shared)
        return len(tokens) - self._cache.reachable(self._slot, shared)

    def propose(self, tokens: list[int], choose: Callable[[np.ndarray], int]) -> Iterator[int]:
        """Yield draft tokens after the `tokens` that were given to `follow`. Each takes one pass."""
        logits = self._cache.extend([self._slot], [tokens[len(self._slot.tokens) :]])[0]
        self._cache.checkpoint_state(self._slot)
        while True:
            token = choose(logits[0])
            yield token
            logits = self._cache.extend([self._slot], [[token]])[0]

    def forget(self) -> None:
        """Empty its cache."""
        self._cache.remove(self._slot)
        self._slot = self._cache.add()


def require_compatible_draft(model: Manifest, draft: Manifest, name: str) -> None:
    """Refuse a draft model whose tokens the model cannot verify cheaply. `name` is for the message."""
    if not model.can_speculate:
        reason = "the model has no cache, so verifying a draft token costs as much as decoding one"
    elif not draft.can_speculate:
        reason = "it has no cache, so each draft token would compute the whole text again"
    elif draft.vocab_size != model.vocab_size:
        reason = f"its vocabulary has {draft.vocab_size:,} tokens, and the model's {model.vocab_size:,}"
    elif draft.tokenizer != model.tokenizer and _vocabulary(draft.tokenizer) != _vocabulary(model.tokenizer):
        reason = "its vocabulary is of the same size, but the ids stand for other text"
    else:
        return
    raise KvportError(
        f"{name} cannot be this model's draft: {reason}. "
        "A draft is a quantized copy of a model with a cache, or a smaller model with the same vocabulary."
    )


def _vocabulary(tokenizer: dict[str, Any]) -> object:
    """Return what the ids stand for. A chat model's tokenizer may differ from its base's in all else."""
    if "json" in tokenizer:
        return json.loads(tokenizer["json"])["model"]["vocab"]
    return tokenizer.get("pieces") or tokenizer.get("tokens") or tokenizer.get("kind")
