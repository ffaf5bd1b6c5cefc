"""Cache slots that begin with what earlier sequences already computed."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from kvport.cache.base import Cache, Slot, Snapshot

Holder = TypeVar("Holder", "Slot", "Snapshot")

PREFIX_BYTES = 256 << 20
MAX_SNAPSHOTS = 64
WORTH_COPYING = 16  # Tokens. Fewer are quicker to compute again.


class Prefixes:
    """Hands out slots, and keeps those handed back as snapshots, dropping the least recently used past `budget` bytes.

    The last slot to come back stays in the cache as it is, so the turns of one conversation copy nothing.
    """

    def __init__(self, cache: Cache, budget: int) -> None:
        self._cache = cache
        self._budget = budget
        self._snapshots: list[Snapshot] = []
        self._parked: Slot | None = None

    def open(self, tokens: list[int], running: Collection[Slot], *, reuse: bool, queued: Iterable[list[int]]) -> Slot:
        """A slot that holds as much of `tokens` as a running slot knows or, with `reuse`, a finished one.

        Fixed-size state can be taken up only at a mark. So the slot will leave one where this prompt parts from
        earlier ones, one where it parts from the `queued` ones, and with `reuse` one at its end.
        """
        wanted: list[int] = []
        if self._cache.manifest.has_fixed_state:
            earlier = [slot.tokens for slot in running]
            if reuse:
                earlier += [holder.tokens for holder in [*self._snapshots, self._parked] if holder]
            for texts in (earlier, queued, [tokens] * reuse):
                wanted.append(max((common_length(text, tokens) for text in texts), default=0))
        slot = self._take(tokens, running, reuse)
        for length in wanted:
            if length >= len(slot.tokens) + WORTH_COPYING:
                self._cache.plan_mark(slot, length)
        return slot

    def _take(self, tokens: list[int], running: Iterable[Slot], reuse: bool) -> Slot:
        donor, from_donor = self._longest(running, tokens)
        snapshot, from_snapshot = self._longest(self._snapshots if reuse else (), tokens)
        if self._parked is not None:
            parked, self._parked = self._parked, None
            shared = self._shared(parked, tokens) if reuse else 0
            if len(parked.tokens) - shared >= WORTH_COPYING:
                self._keep(parked)
            if shared > 0 and shared >= max(from_donor, from_snapshot):
                self._cache.rewind(parked, shared)
                return parked
            self._cache.remove(parked)
        slot = self._cache.add()
        if snapshot is not None and from_snapshot >= from_donor:
            self._cache.restore(slot, snapshot, from_snapshot)
            self._snapshots.sort(key=lambda kept: kept is snapshot)
        elif donor is not None:
            self._cache.restore(slot, self._cache.save(donor), from_donor)
        return slot

    def close(self, slot: Slot, *, last: bool) -> None:
        """Take back a slot whose contents may serve again. `last` says that no other is running."""
        if last:
            self._parked = slot
            return
        if len(slot.tokens) >= WORTH_COPYING:
            self._keep(slot)
        self._cache.remove(slot)

    def _keep(self, slot: Slot) -> None:
        if self._cache.manifest.state_bytes(len(slot.tokens)) >= self._budget:
            return
        snapshot = self._cache.save(slot)
        if snapshot.nbytes > self._budget:
            return
        kept = [old for old in self._snapshots if common_length(old.tokens, slot.tokens) < len(old.tokens)]
        self._snapshots = [*kept, snapshot][-MAX_SNAPSHOTS:]
        while sum(old.nbytes for old in self._snapshots) > self._budget:
            del self._snapshots[0]

    def _shared(self, holder: Slot | Snapshot, tokens: list[int]) -> int:
        return self._cache.reachable(holder, common_length(holder.tokens, tokens))

    def _longest(self, holders: Iterable[Holder], tokens: list[int]) -> tuple[Holder | None, int]:
        """The holder that gives the longest start of `tokens`, if that is worth copying, and how long it is."""
        lengths = ((holder, self._shared(holder, tokens)) for holder in holders)
        return max((pair for pair in lengths if pair[1] >= WORTH_COPYING), key=lambda pair: pair[1], default=(None, 0))


def common_length(first: Iterable[int], second: Iterable[int]) -> int:
    length = 0
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        length += 1
    return length
