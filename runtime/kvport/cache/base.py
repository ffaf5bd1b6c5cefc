"""Sequences of tokens, and the logits that follow them, whatever kind of cache the file has."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from kvport.backend.session import Session
from kvport_common.errors import KvportError

CHUNK = 256
"""The most tokens in one prefill pass over a cache, which keeps a long prompt's memory linear in its length."""
_PAIRS, _SMALLEST_CHUNK = 1 << 19, 64  # Attention holds a score for each new token and each key, so chunks shrink.


class Mark(NamedTuple):
    """A copy of a sequence's fixed-size states as they were at `length` tokens, to go back to."""

    length: int
    states: list[np.ndarray]
    lasting: bool = False


@dataclass(eq=False)
class Slot:
    """One sequence's place in a cache. Only its cache changes it."""

    tokens: list[int] = field(default_factory=list)
    index: int = 0
    """Along the batch axis of the buffers."""
    side: int = 0
    computed: int = 0
    """How many of the tokens the states stand for. After going back it may be fewer: the next pass reads the rest."""
    aligned: int = 0
    """How many of them were computed as in a prefill from the first token: alone, and one whole chunk to a pass."""
    marks: list[Mark] = field(default_factory=list)
    planned_marks: set[int] = field(default_factory=set)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A slot, copied out of its cache: the growing states, and the fixed ones as marks."""

    tokens: list[int]
    states: list[np.ndarray]
    marks: tuple[Mark, ...] = ()
    aligned: int = 0

    @property
    def nbytes(self) -> int:
        arrays = [*self.states, *(state for mark in self.marks for state in mark.states)]
        return 8 * len(self.tokens) + sum(array.nbytes for array in arrays)


class Cache(ABC):
    """For one thread at a time. Several caches may share a session."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.manifest = session.manifest
        self._grows = any(state.grows for state in self.manifest.states)

    def chunk_size(self, start: int) -> int:
        """How many tokens a prefill pass takes when `start` tokens come before them."""
        return min(max(_PAIRS // (start + CHUNK), _SMALLEST_CHUNK), CHUNK) if self._grows else CHUNK

    def chunk_ends(self, start: int = 0) -> Iterator[int]:
        """Yield, without end, the lengths at which the passes of a prefill from `start` end."""
        while True:
            start += self.chunk_size(start)
            yield start

    def align(self, length: int) -> int:
        """Round a length down to whole chunks, counted from the first token."""
        return max(takewhile(lambda end: end <= length, self.chunk_ends()), default=0)

    def add(self) -> Slot:
        return Slot()

    def remove(self, slot: Slot) -> None:
        slot.tokens.clear()

    def trim(self, slot: Slot, length: int) -> None:
        """Keep the first `length` tokens. It is always exact, and free where `reachable` gives that length."""
        del slot.tokens[length:]

    def reachable(self, holder: Slot | Snapshot, length: int) -> int:
        """The most tokens, up to `length`, that one can go back to with nothing to compute again."""
        return length

    def checkpoint_state(self, slot: Slot) -> None:  # noqa: B027
        """Make the slot's present length reachable, until the next such call."""

    def plan_checkpoint(self, slot: Slot, length: int) -> None:  # noqa: B027
        """Make a length that the slot is at, or is about to pass, reachable, for later sequences that start alike."""

    def unbind(self) -> None:  # noqa: B027
        """Make the next pass bind its states afresh, as a first pass does."""

    def save(self, slot: Slot) -> Snapshot:
        return Snapshot(list(slot.tokens), [])

    def restore(self, slot: Slot, snapshot: Snapshot, length: int) -> None:
        """Make the slot the snapshot's first `length` tokens."""
        slot.tokens[:] = snapshot.tokens[:length]

    def extend(self, slots: Sequence[Slot], tokens: Sequence[Sequence[int]], keep: int = 1) -> list[np.ndarray]:
        """Append to each slot, and give the logits [keep, vocabulary] of its last positions; 0 keeps all new ones.

        After a failure the slots are as they were.
        """
        before = [len(slot.tokens) for slot in slots]
        for length, new in zip(before, tokens, strict=True):
            self._check(length, new)
        try:
            logits = self._extend(slots, tokens, keep)
        except BaseException as error:
            for slot, length in zip(slots, before, strict=True):
                self.trim(slot, length)
            if isinstance(error, MemoryError) and not isinstance(error, KvportError):
                raise self.session.out_of_memory() from error
            raise
        return [scores[:, : self.manifest.vocab_size] for scores in logits]

    def _check(self, length: int, new: Sequence[int]) -> None:
        context, size = self.manifest.context_length, self.manifest.vocab_size
        if len(new) == 0:
            raise KvportError("At least one token is needed.")
        if length + len(new) > self.manifest.max_length:
            raise KvportError(f"The sequence has {length + len(new):,} tokens and this model holds {context:,}.")
        if min(new) < 0 or max(new) >= size:  # A packed embedding would give zeros, and no error.
            wrong = next(token for token in new if not 0 <= token < size)
            raise KvportError(f"Token id {wrong} is out of range: this model's ids run from 0 to {size - 1}.")

    @abstractmethod
    def _extend(self, slots: Sequence[Slot], tokens: Sequence[Sequence[int]], keep: int) -> list[np.ndarray]: ...
