"""Implements prefix caching: a new sequence starts from what running or finished ones have computed of its prompt."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

if TYPE_CHECKING:
    from kvport.cache.base import Cache, Slot, Snapshot

Holder = TypeVar("Holder", "Slot", "Snapshot")

PREFIX_BYTES = 256 << 20
MAX_SNAPSHOTS = 64
WORTH_COPYING = 16  # Tokens. Fewer are quicker to compute again.
_UNSETTLED = 16  # Tokens at the end of a prompt that a chat template may write differently in the next chat turn.


class PrefixQuery(NamedTuple):
    """The tokens that a new sequence would like to find computed, and whose work it may take."""

    tokens: list[int]
    owner: Hashable
    reuse: bool
    """Whether finished sequences count, and not only running ones."""
    aligned: bool
    """Whether to take only whole prefill chunks, whose values are those of a cold run to the last bit."""


class PrefixCache:
    """Hands out slots, and keeps those handed back as snapshots.

    Past `budget` bytes, the least recently used snapshots go. The last slot to come back is parked: it stays in the
    cache as it is, so the turns of one conversation copy nothing.

    Tokens are only ever compared with tokens of the same owner. So neither what a sequence reuses nor how long it
    takes depends on what another owner's text says.
    """

    def __init__(self, cache: Cache, budget: int) -> None:
        self._cache = cache
        self._budget = budget
        self._snapshots: dict[Snapshot, Hashable] = {}  # With their owners, the least recently used first.
        self._parked: Slot | None = None
        self._parked_owner: Hashable = None

    def open(self, query: PrefixQuery, running: Collection[Slot], queued: Iterable[list[int]]) -> Slot:
        """Return a slot that holds as long a prefix of the query's tokens as can be found.

        `running` are the slots of the owner's other sequences, and `queued` the prompts of those that have none yet.

        Fixed-size state can be reused only from a checkpoint. So the slot will take one where this prompt diverges from
        earlier ones, one where it diverges from the queued ones, and with `reuse` one near its end.
        """
        finished = self._snapshots_of(query.owner) if query.reuse else []
        parked = self._parked if query.reuse and self._parked_owner == query.owner else None
        earlier = [slot.tokens for slot in (*running, parked) if slot] + [snapshot.tokens for snapshot in finished]
        forks = []
        if self._cache.manifest.has_fixed_state:  # Found first, as `_take` may cut the parked slot short.
            forks = [_longest_prefix(query.tokens, texts) for texts in (earlier, queued)]
        slot = self._take(query, running, finished, parked)
        checkpoints = [length for length in forks if length >= len(slot.tokens) + WORTH_COPYING]
        if query.reuse and (settled := max(len(query.tokens) - _UNSETTLED, len(slot.tokens))) >= WORTH_COPYING:
            checkpoints.append(settled)
        for length in checkpoints:
            self._cache.plan_checkpoint(slot, self._cache.align(length) if query.aligned else length)
        return slot

    def close(self, slot: Slot, owner: Hashable, *, last: bool) -> None:
        """Take back a slot whose contents may serve again. `last` says that no other is running."""
        if last and self._parked is None:
            self._parked, self._parked_owner = slot, owner
            return
        if len(slot.tokens) >= WORTH_COPYING:
            self._keep(slot, owner)
        self._cache.remove(slot)

    def _take(
        self, query: PrefixQuery, running: Iterable[Slot], finished: Iterable[Snapshot], parked: Slot | None
    ) -> Slot:
        """Make a slot from whichever has the longest prefix: the parked slot, a snapshot or a running slot."""
        donor, from_donor = self._longest(running, query)
        snapshot, from_snapshot = self._longest(finished, query)
        from_parked = self._shared(parked, query) if parked else 0
        if snapshot is not None:
            self._snapshots[snapshot] = self._snapshots.pop(snapshot)
        if (slot := self._parked) is not None:
            self._parked = None
            if len(slot.tokens) - from_parked >= WORTH_COPYING:
                self._keep(slot, self._parked_owner)
            if from_parked >= max(from_donor, from_snapshot, 1):
                self._cache.trim(slot, from_parked)
                return slot
            self._cache.remove(slot)
        slot = self._cache.add()
        if snapshot is not None and from_snapshot >= from_donor:
            self._cache.restore(slot, snapshot, from_snapshot)
        elif donor is not None:
            self._cache.restore(slot, self._cache.save(donor), from_donor)
        return slot

    def _keep(self, slot: Slot, owner: Hashable) -> None:
        """Save the slot as a snapshot, in place of the owner's snapshots that are prefixes of it."""
        if self._cache.manifest.state_bytes(len(slot.tokens)) >= self._budget:
            return
        snapshot = self._cache.save(slot)
        if snapshot.nbytes > self._budget:
            return
        for old in self._snapshots_of(owner):
            if common_length(old.tokens, slot.tokens) == len(old.tokens) and old.aligned <= snapshot.aligned:
                del self._snapshots[old]
        self._snapshots[snapshot] = owner
        while len(self._snapshots) > MAX_SNAPSHOTS or sum(old.nbytes for old in self._snapshots) > self._budget:
            del self._snapshots[next(iter(self._snapshots))]

    def _snapshots_of(self, owner: Hashable) -> list[Snapshot]:
        return [snapshot for snapshot, its_owner in self._snapshots.items() if its_owner == owner]

    def _shared(self, holder: Slot | Snapshot, query: PrefixQuery) -> int:
        """Count the query's tokens that can be taken from the holder."""
        length = common_length(holder.tokens, query.tokens)
        if query.aligned:
            length = self._cache.align(min(length, holder.aligned))
        return self._cache.reachable(holder, length)

    def _longest(self, holders: Iterable[Holder], query: PrefixQuery) -> tuple[Holder | None, int]:
        """Find the holder that gives the most tokens, if they are worth copying, and how many they are."""
        lengths = ((holder, self._shared(holder, query)) for holder in holders)
        return max((pair for pair in lengths if pair[1] >= WORTH_COPYING), key=lambda pair: pair[1], default=(None, 0))


def _longest_prefix(tokens: list[int], texts: Iterable[list[int]]) -> int:
    return max((common_length(text, tokens) for text in texts), default=0)


def common_length(first: Iterable[int], second: Iterable[int]) -> int:
    """Return the length of the common prefix of two lists of tokens."""
    length = 0
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        length += 1
    return length
