"""Implements the cache interface for a file that has no cache."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from kvport.cache.base import Cache, Slot


class NoCache(Cache):
    """Keeps only the tokens: every pass computes the whole sequence again."""

    def _extend(self, slots: Sequence[Slot], tokens: Sequence[Sequence[int]], keep: int) -> list[np.ndarray]:
        wanted = {slot: min(keep or len(new), len(new)) for slot, new in zip(slots, tokens, strict=True)}
        for slot, new in zip(slots, tokens, strict=True):
            slot.tokens.extend(new)
        logits: dict[Slot, np.ndarray] = {}
        for group in self._groups(slots):
            scores = self._pass([slot.tokens for slot in group], max(wanted[slot] for slot in group))
            logits.update({slot: own[-wanted[slot] :] for slot, own in zip(group, scores, strict=True)})
        return [logits[slot] for slot in slots]

    def _groups(self, slots: Sequence[Slot]) -> list[list[Slot]]:
        """Group the slots that share a pass. Only equal lengths do, so that no model ever sees padding."""
        if not self.manifest.batched:
            return [[slot] for slot in slots]
        ordered = sorted(slots, key=lambda slot: len(slot.tokens))
        return [list(group) for _, group in groupby(ordered, key=lambda slot: len(slot.tokens))]

    def _pass(self, tokens: list[list[int]], keep: int) -> np.ndarray:
        ids = np.array(tokens, np.int64)
        padding = self.manifest.context_length - ids.shape[1] if self.manifest.fixed_window else 0
        feed = {"input_ids": np.pad(ids, ((0, 0), (0, padding))), "logits_to_keep": np.array([keep + padding])}
        return self.session.run(feed)[:, :keep]
