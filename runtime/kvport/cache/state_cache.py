"""Running a file that has a cache."""

from collections.abc import Sequence
from itertools import pairwise, takewhile

import numpy as np

from kvport.backend.binding import Binding
from kvport.backend.session import Session
from kvport.cache.base import Cache, Mark, Slot, Snapshot
from kvport.cache.buffers import Fixed, Growing

STEP = 256
"""Buffers grow by at least this many positions."""
LASTING_MARKS = 3


class StateCache(Cache):
    """A slot is one index of the state buffers. A pass takes one token for adjacent slots, or a chunk for one.

    Fixed-size states cannot forget a token. Going back from 10 tokens to 7, with a mark at 4, restores that mark and
    leaves `computed` at 4. The next pass then reads tokens 4 to 6 again, in front of its own.
    """

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        states = self.manifest.states
        self._growing = Growing(session, [state for state in states if state.grows])
        self._fixed = Fixed(session, [state for state in states if not state.grows])
        self._kinds = (self._growing, self._fixed)
        self._needs_marks = self.manifest.has_fixed_state
        self._slots: list[Slot] = []
        self._bindings: dict[tuple[int, int, int], Binding] = {}
        self._room = self._capacity = 0

    def add(self) -> Slot:
        slot = Slot(index=min(set(range(len(self._slots) + 1)) - {other.index for other in self._slots}))
        self._slots.append(slot)
        return slot

    def remove(self, slot: Slot) -> None:
        if slot not in self._slots:
            return
        self.trim(slot, 0)
        self._slots.remove(slot)
        if self._slots:
            self._growing.reset(slot)
        elif self._room > 1 or self._capacity > STEP:  # Any less is what the next sequence will need.
            self.unbind()
            self._room = self._capacity = 0
            for kind in self._kinds:
                kind.release()

    def trim(self, slot: Slot, length: int) -> None:
        super().trim(slot, length)
        slot.planned_marks.clear()
        if length < slot.computed:
            slot.computed = min(kind.go_back(slot, length) for kind in self._kinds)
            if slot.computed < slot.aligned:
                slot.aligned = self.align(slot.computed)

    def reachable(self, holder: Slot | Snapshot, length: int) -> int:
        if not self._needs_marks:
            return length
        lengths = [holder.computed if isinstance(holder, Slot) else 0, *(mark.length for mark in holder.marks)]
        return max((known for known in lengths if known <= length), default=0)

    def checkpoint_state(self, slot: Slot) -> None:
        if self._needs_marks:
            slot.marks = self._with_mark(slot, [mark for mark in slot.marks if mark.lasting], lasting=False)

    def plan_checkpoint(self, slot: Slot, length: int) -> None:
        if self._needs_marks and length >= max(slot.computed, 1):
            slot.planned_marks.add(length)
            if length == slot.computed:
                self._keep_lasting_mark(slot)

    def save(self, slot: Slot) -> Snapshot:
        if not slot.computed:
            return Snapshot(list(slot.tokens), [])
        kept = [mark for mark in slot.marks if mark.lasting]
        marks = self._with_mark(slot, kept, lasting=False) if self._needs_marks else []
        return Snapshot(list(slot.tokens), self._growing.save(slot), tuple(marks), slot.aligned)

    def restore(self, slot: Slot, snapshot: Snapshot, length: int) -> None:
        self.trim(slot, 0)
        stored = min((state.shape[1] for state in snapshot.states), default=0)
        if computed := self.reachable(snapshot, length) if self._needs_marks else min(length, stored):
            self._reserve(slot.index + 1, computed)
            slot.computed, slot.marks = computed, list(snapshot.marks)
            slot.aligned = self.align(min(computed, snapshot.aligned))
            self._growing.restore(slot, snapshot.states)
            self._fixed.go_back(slot, computed)
        super().restore(slot, snapshot, length)

    def _extend(self, slots: Sequence[Slot], tokens: Sequence[Sequence[int]], keep: int) -> list[np.ndarray]:
        for slot, new in zip(slots, tokens, strict=True):
            slot.tokens.extend(new)
        # A slot with several tokens goes alone: padding the others would cost more than sharing the weights saves.
        stepping = [slot for slot in slots if len(slot.tokens) - slot.computed == 1]
        if len(stepping) == len(slots) == 1:
            return [self._pass(slots, 1, 1)[0]]
        logits: dict[Slot, np.ndarray] = {}
        if stepping and self.manifest.batched:
            stepping = self._side_by_side(stepping)
            logits.update(zip(stepping, self._pass(stepping, 1, 1), strict=True))
        return [
            logits[slot] if slot in logits else self._in_chunks(slot, min(keep or len(new), len(new)))
            for slot, new in zip(slots, tokens, strict=True)
        ]

    def _in_chunks(self, slot: Slot, keep: int) -> np.ndarray:
        end = len(slot.tokens)
        self._reserve(slot.index + 1, end)
        ends = takewhile(lambda length: length < end, self.chunk_ends(slot.computed))
        marks = (length for length in slot.planned_marks if slot.computed < length < end)
        kept = []
        for start, stop in pairwise(sorted({slot.computed, *ends, *marks, end})):
            wanted = stop - max(start, end - keep)
            logits = self._pass([slot], stop - start, max(wanted, 1))
            if wanted > 0:
                kept.append(logits[0])
        return kept[0] if len(kept) == 1 else np.concatenate(kept)

    def _pass(self, slots: Sequence[Slot], length: int, keep: int) -> np.ndarray:
        """Compute the next `length` tokens of each slot."""
        pasts = [slot.computed for slot in slots]
        self._reserve(slots[-1].index + 1, max(pasts) + length)
        binding = self._binding(slots[0].index, len(slots), slots[0].side)
        for slot in slots:
            if not slot.computed:
                self._fixed.reset(slot)
            slot.computed += length  # Before the pass: one that fails may leave the states half written.
        logits = binding.run([slot.tokens[slot.computed - length : slot.computed] for slot in slots], pasts, keep)
        for slot in slots:
            slot.side ^= self._fixed.alternates
            if slot.aligned == slot.computed - length and length == self.chunk_size(slot.aligned):
                slot.aligned = slot.computed
            if slot.computed in slot.planned_marks:
                self._keep_lasting_mark(slot)
        return logits

    def _keep_lasting_mark(self, slot: Slot) -> None:
        """The first stays, as it is likely to be a system prompt, and so do the latest."""
        slot.planned_marks.remove(slot.computed)
        slot.marks = self._with_mark(slot, [mark for mark in slot.marks if mark.lasting], lasting=True)
        del slot.marks[1 : 1 - LASTING_MARKS]

    def _with_mark(self, slot: Slot, earlier: list[Mark], *, lasting: bool) -> list[Mark]:
        if slot.computed == (earlier[-1].length if earlier else 0):
            return earlier
        return [*earlier, Mark(slot.computed, self._fixed.save(slot), lasting)]

    def unbind(self) -> None:
        self._bindings.clear()

    def _binding(self, first: int, count: int, side: int) -> Binding:
        if (binding := self._bindings.get((first, count, side))) is None:
            binding = Binding(self.session, first, count)
            for kind in self._kinds:
                kind.bind(binding, side)
            self._bindings[first, count, side] = binding
        return binding

    def _reserve(self, room: int, length: int) -> None:
        """Have buffers for `room` slots of `length` positions."""
        if room <= self._room and (length <= self._capacity or not self._grows):
            return
        capacity = self._capacity
        if length > capacity and self._grows:
            capacity = min(-(-max(length, capacity * 5 // 4) // STEP) * STEP, self.manifest.context_length)
        if self.session.memory[0] == "cpu":  # Spare slots cost nothing there, and save copying.
            room = 1 << (room - 1).bit_length()
        room = max(room, self._room)
        self.unbind()
        for kind in self._kinds:
            kind.grow(room, capacity, self._slots)
        self._room, self._capacity = room, capacity

    def _side_by_side(self, slots: list[Slot]) -> list[Slot]:
        """Make the slots fit one binding: adjacent, and with their pasts on one side. Lists them in order."""
        taken = {slot.index for slot in slots}
        self._reserve(max(taken) + 1, 1)
        if max(taken) - min(taken) >= len(slots):
            strays = [slot for slot in slots if slot.index >= len(slots)]
            for slot, index in zip(strays, sorted(set(range(len(slots))) - taken), strict=True):
                self._move({slot: index} | {other: slot.index for other in self._slots if other.index == index})
        side = int(2 * sum(slot.side for slot in slots) > len(slots))
        for slot in slots:
            if slot.side != side:
                self._fixed.turn(slot, side)
        return sorted(slots, key=lambda slot: slot.index)

    def _move(self, targets: dict[Slot, int]) -> None:
        try:
            for kind in self._kinds:
                kind.move(targets)
        except BaseException:  # They are half moved, so their tokens will be read again.
            for slot in targets:
                slot.computed, slot.aligned, slot.marks = 0, 0, []
            raise
        for slot, index in targets.items():
            slot.index = index
