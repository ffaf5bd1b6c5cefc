"""Sequences of tokens, and the logits that follow them, whatever kind of cache the file has."""

from collections.abc import Sequence

import numpy as np

from kvport.backend.session import Session
from kvport.cache.base import Cache, Snapshot
from kvport.cache.base import Slot as Row
from kvport.cache.key_values import StateBuffers

CHUNK = 256
"""The most tokens in one pass over a cache, which keeps a long prompt's memory linear in its length."""
_PAIRS, _SMALLEST_CHUNK = 1 << 19, 64  # Attention holds a score for each new token and each key, so chunks shrink.


class KeyValueCache(Cache):
    """Each row has a slot in the state buffers. A pass works on adjacent slots."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._buffers = StateBuffers(session)
        self._slots: dict[Row, int] = {}

    def add(self) -> Row:
        row = Row()
        self._slots[row] = min(set(range(len(self._slots) + 1)) - set(self._slots.values()))
        return row

    def remove(self, row: Row) -> None:
        super().remove(row)
        self._slots.pop(row, None)
        if not self._slots:
            self._buffers.trim()

    def save(self, row: Row) -> Snapshot:
        self._buffers.reserve(self._slots[row] + 1, len(row.tokens))
        return Snapshot(list(row.tokens), self._buffers.read(self._slots[row], len(row.tokens)))

    def restore(self, row: Row, snapshot: Snapshot, length: int) -> None:
        self._buffers.reserve(self._slots[row] + 1, length)
        self._buffers.write(self._slots[row], [state[:, :length] for state in snapshot.states])
        super().restore(row, snapshot, length)

    def _extend(self, rows: Sequence[Row], tokens: Sequence[Sequence[int]], keep: int) -> list[np.ndarray]:
        if len(rows) == 1 and len(tokens[0]) == 1:
            return [self._pass(rows, tokens, 1)[0]]
        # Rows of several tokens go alone: padding them would cost more than sharing the weights saves.
        new = dict(zip(rows, tokens, strict=True))
        together = [row for row in rows if len(new[row]) == 1] if self.manifest.batched else []
        logits: dict[Row, np.ndarray] = {}
        if together:
            together = self._make_adjacent(together)
            logits.update(zip(together, self._pass(together, [new[row] for row in together], 1), strict=True))
        return [logits[row] if row in logits else self._in_chunks(row, new[row], keep) for row in rows]

    def _in_chunks(self, row: Row, tokens: Sequence[int], keep: int) -> np.ndarray:
        self._buffers.reserve(self._slots[row] + 1, len(row.tokens) + len(tokens))
        first_kept = max(len(tokens) - keep, 0) if keep else 0
        kept = []
        size = min(max(_PAIRS // (len(row.tokens) + len(tokens)), _SMALLEST_CHUNK), CHUNK)
        for start in range(0, len(tokens), size):
            chunk = tokens[start : start + size]
            wanted = start + len(chunk) - max(start, first_kept)
            logits = self._pass([row], [chunk], max(wanted, 1))
            if wanted > 0:
                kept.append(logits[0])
        return kept[0] if len(kept) == 1 else np.concatenate(kept)

    def _pass(self, rows: Sequence[Row], tokens: Sequence[Sequence[int]], keep: int) -> np.ndarray:
        pasts = [len(row.tokens) for row in rows]
        logits = self._buffers.run(self._slots[rows[0]], tokens, pasts, keep)
        for row, new in zip(rows, tokens, strict=True):
            row.tokens.extend(new)
        return logits

    def _make_adjacent(self, rows: list[Row]) -> list[Row]:
        """Move the rows to the first slots unless they are adjacent already, and list them in slot order."""
        taken = {self._slots[row] for row in rows}
        if max(taken) - min(taken) >= len(rows):
            strays = [row for row in rows if self._slots[row] >= len(rows)]
            for row, slot in zip(strays, sorted(set(range(len(rows))) - taken), strict=True):
                self._move(row, slot)
        return sorted(rows, key=self._slots.__getitem__)

    def _move(self, row: Row, slot: int) -> None:
        moves = [(row, slot)] + [(other, self._slots[row]) for other, held in self._slots.items() if held == slot]
        saved = [self.save(mover) for mover, _ in moves]
        for (mover, target), snapshot in zip(moves, saved, strict=True):
            self._slots[mover] = target
            self.restore(mover, snapshot, len(snapshot.tokens))
