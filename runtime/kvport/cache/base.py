"""Defines the interface of every cache: append tokens to a sequence, get their logits, and trim them off again."""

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
# Attention holds a score for each new token and each key, so chunks shrink as the sequence grows.
_MAX_SCORES, _SMALLEST_CHUNK = 1 << 19, 64


class StateCheckpoint(NamedTuple):
    """A copy of a sequence's fixed-size states as they were at `length` tokens, which a trim can restore."""

    length: int
    states: list[np.ndarray]
    lasting: bool = False
    """Whether it outlives the next checkpoint, so that a later prompt can start from it."""


@dataclass(eq=False)
class Slot:
    """One sequence's place in a cache. Only its cache changes it."""

    tokens: list[int] = field(default_factory=list)
    index: int = 0
    """Its position on the batch axis of the buffers."""
    past_buffer: int = 0
    """Which of the two buffers of a double-buffered state the next pass reads: 0 or 1."""
    computed: int = 0
    """How many of the tokens are in the states. After a trim it may be fewer: the next pass recomputes the rest."""
    aligned: int = 0
    """How many of those were computed exactly as a cold prefill would: alone, and one whole chunk to a pass."""
    checkpoints: list[StateCheckpoint] = field(default_factory=list)
    planned_checkpoints: set[int] = field(default_factory=set)
    """The lengths at which a prefill will stop to take a lasting checkpoint."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A slot that was copied out of its cache: its growing states, and the checkpoints of its fixed-size ones."""

    tokens: list[int]
    states: list[np.ndarray]
    checkpoints: tuple[StateCheckpoint, ...] = ()
    aligned: int = 0

    @property
    def nbytes(self) -> int:
        """The memory that it takes, with its checkpoints."""
        arrays = [*self.states, *(state for saved in self.checkpoints for state in saved.states)]
        return 8 * len(self.tokens) + sum(array.nbytes for array in arrays)


class Cache(ABC):
    """Holds the states of any number of sequences, and runs the model on their new tokens.

    A cache is for one thread at a time. Several caches may share a session.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self.manifest = session.manifest
        self._grows = any(state.grows for state in self.manifest.states)

    def chunk_size(self, start: int) -> int:
        """Return how many tokens a prefill pass takes after `start` tokens. Every prefill is cut by this rule."""
        return min(max(_MAX_SCORES // (start + CHUNK), _SMALLEST_CHUNK), CHUNK) if self._grows else CHUNK

    def chunk_ends(self, start: int = 0) -> Iterator[int]:
        """Yield, without end, the lengths at which the passes of a prefill from `start` end."""
        while True:
            start += self.chunk_size(start)
            yield start

    def round_up(self, start: int, count: int) -> int:
        """Round a number of tokens that follow `start` up to whole chunks."""
        return next(end - start for end in self.chunk_ends(start) if end - start >= count)

    def align(self, length: int) -> int:
        """Round a length down to whole chunks, counted from the first token."""
        return max(takewhile(lambda end: end <= length, self.chunk_ends()), default=0)

    def add(self) -> Slot:
        """Make an empty slot for a new sequence."""
        return Slot()

    def remove(self, slot: Slot) -> None:
        """Free a slot."""
        slot.tokens.clear()

    def trim(self, slot: Slot, length: int) -> None:
        """Keep the first `length` tokens. That is always exact, and free where `reachable` returns `length`."""
        del slot.tokens[length:]

    def reachable(self, holder: Slot | Snapshot, length: int) -> int:
        """Return the greatest length, up to `length`, to which a trim needs no token computed again."""
        return length

    def checkpoint_state(self, slot: Slot) -> None:  # noqa: B027
        """Make the slot's present length reachable, until the next such call."""

    def plan_checkpoint(self, slot: Slot, length: int) -> None:  # noqa: B027
        """Make a length that the slot is at, or will pass, reachable for later prompts with the same prefix."""

    def unbind(self) -> None:  # noqa: B027
        """Make the next pass bind its states afresh, as a first pass does."""

    def save(self, slot: Slot) -> Snapshot:
        """Copy a slot out of the cache."""
        return Snapshot(list(slot.tokens), [])

    def restore(self, slot: Slot, snapshot: Snapshot, length: int) -> None:
        """Replace the slot's contents by the snapshot's first `length` tokens."""
        slot.tokens[:] = snapshot.tokens[:length]

    def extend(self, slots: Sequence[Slot], tokens: Sequence[Sequence[int]], keep: int = 1) -> list[np.ndarray]:
        """Append tokens to each slot, and return the logits [keep, vocabulary] of its last `keep` positions.

        A `keep` of 0 returns those of all new positions. After a failure the slots hold the tokens that they held.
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
    def _extend(self, slots: Sequence[Slot], tokens: Sequence[Sequence[int]], keep: int) -> list[np.ndarray]:
        """Do the work of `extend`, on tokens that have been checked."""
