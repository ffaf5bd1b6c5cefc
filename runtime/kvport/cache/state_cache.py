"""Implements the cache of a file that has state: a KV cache, windows, recurrent states, or any mix of them."""

from collections.abc import Sequence
from itertools import pairwise, takewhile

import numpy as np

from kvport.backend.binding import Binding
from kvport.backend.session import Session
from kvport.cache.base import Cache, Slot, Snapshot, StateCheckpoint
from kvport.cache.buffers import FixedBuffers, GrowingBuffers

_GROWTH = 256  # Buffers grow by at least this many positions.
_MAX_LASTING_CHECKPOINTS = 3


class StateCache(Cache):
    """Keeps each slot at one index of the state buffers.

    A pass either decodes one token for each of several adjacent slots, or prefills a chunk for one.

    Fixed-size states cannot forget a token. A trim from 10 tokens to 7, with a checkpoint at 4, restores that
    checkpoint and leaves `computed` at 4. The next pass then computes tokens 4 to 6 again, in front of its own.
    """

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        states = self.manifest.states
        self._growing = GrowingBuffers(session, [state for state in states if state.grows])
        self._fixed = FixedBuffers(session, [state for state in states if not state.grows])
        self._kinds = (self._growing, self._fixed)
        self._needs_checkpoints = self.manifest.has_fixed_state
        self._slots: list[Slot] = []
        self._bindings: dict[tuple[int, int, int], Binding] = {}
        self._room = self._capacity = 0  # The buffers' slots, and their positions.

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
        elif self._room > 1 or self._capacity > _GROWTH:  # Any less is what the next sequence will need.
            self.unbind()
            self._room = self._capacity = 0
            for kind in self._kinds:
                kind.release()

    def trim(self, slot: Slot, length: int) -> None:
        super().trim(slot, length)
        slot.planned_checkpoints.clear()
        if length < slot.computed:
            self._trim_states(slot, length)

    def _trim_states(self, slot: Slot, length: int) -> None:
        slot.computed = min(kind.trim(slot, length) for kind in self._kinds)
        if slot.computed < slot.aligned:
            slot.aligned = self.align(slot.computed)

    def reachable(self, holder: Slot | Snapshot, length: int) -> int:
        if not self._needs_checkpoints:
            return length
        lengths = [holder.computed if isinstance(holder, Slot) else 0, *(saved.length for saved in holder.checkpoints)]
        return max((known for known in lengths if known <= length), default=0)

    def checkpoint_state(self, slot: Slot) -> None:
        if self._needs_checkpoints:
            slot.checkpoints = self._with_checkpoint(slot, lasting=False)

    def plan_checkpoint(self, slot: Slot, length: int) -> None:
        if self._needs_checkpoints and length >= max(slot.computed, 1):
            slot.planned_checkpoints.add(length)
            if length == slot.computed:
                self._take_lasting_checkpoint(slot)

    def save(self, slot: Slot) -> Snapshot:
        if not slot.computed:
            return Snapshot(list(slot.tokens), [])
        checkpoints = self._with_checkpoint(slot, lasting=False) if self._needs_checkpoints else []
        return Snapshot(list(slot.tokens), self._growing.save(slot), tuple(checkpoints), slot.aligned)

    def restore(self, slot: Slot, snapshot: Snapshot, length: int) -> None:
        self.trim(slot, 0)
        stored = min((state.shape[1] for state in snapshot.states), default=0)
        if computed := self.reachable(snapshot, length) if self._needs_checkpoints else min(length, stored):
            self._reserve(slot.index + 1, computed)
            slot.computed, slot.checkpoints = computed, list(snapshot.checkpoints)
            slot.aligned = self.align(min(computed, snapshot.aligned))
            self._growing.restore(slot, snapshot.states)
            self._fixed.trim(slot, computed)
        super().restore(slot, snapshot, length)

    def _extend(self, slots: Sequence[Slot], tokens: Sequence[Sequence[int]], keep: int) -> list[np.ndarray]:
        for slot, new in zip(slots, tokens, strict=True):
            slot.tokens.extend(new)
        # A slot with several tokens goes alone: padding the others would cost more than sharing the weights saves.
        decoding = [slot for slot in slots if len(slot.tokens) - slot.computed == 1]
        if len(decoding) == len(slots) == 1:
            return [self._pass(slots, 1, 1)[0]]
        logits: dict[Slot, np.ndarray] = {}
        if decoding and self.manifest.batched:
            decoding = self._gather(decoding)
            logits.update(zip(decoding, self._pass(decoding, 1, 1), strict=True))
        return [
            logits[slot] if slot in logits else self._prefill(slot, min(keep or len(new), len(new)))
            for slot, new in zip(slots, tokens, strict=True)
        ]

    def _prefill(self, slot: Slot, keep: int) -> np.ndarray:
        """Compute the slot's remaining tokens chunk by chunk, and stop at each planned checkpoint too."""
        end = len(slot.tokens)
        self._reserve(slot.index + 1, end)
        ends = takewhile(lambda length: length < end, self.chunk_ends(slot.computed))
        checkpoints = (length for length in slot.planned_checkpoints if slot.computed < length < end)
        kept = []
        for start, stop in pairwise(sorted({slot.computed, *ends, *checkpoints, end})):
            wanted = stop - max(start, end - keep)
            logits = self._pass([slot], stop - start, max(wanted, 1))
            if wanted > 0:
                kept.append(logits[0])
        return kept[0] if len(kept) == 1 else np.concatenate(kept)

    def _pass(self, slots: Sequence[Slot], length: int, keep: int) -> np.ndarray:
        """Compute the next `length` tokens of each slot."""
        pasts = [slot.computed for slot in slots]
        self._reserve(slots[-1].index + 1, max(pasts) + length)
        binding = self._binding(slots[0].index, len(slots), slots[0].past_buffer)
        for slot in slots:
            if not slot.computed:
                self._fixed.reset(slot)
            slot.computed += length  # Before the pass: one that fails may leave the states half written.
        try:
            logits = binding.run([slot.tokens[slot.computed - length : slot.computed] for slot in slots], pasts, keep)
        except BaseException:  # The caller's trim would miss a pass that only recomputed tokens that the slot held.
            for slot, past in zip(slots, pasts, strict=True):
                self._trim_states(slot, past)
            raise
        for slot in slots:
            slot.past_buffer ^= self._fixed.double_buffered
            if slot.aligned == slot.computed - length and length == self.chunk_size(slot.aligned):
                slot.aligned = slot.computed
            if slot.computed in slot.planned_checkpoints:
                self._take_lasting_checkpoint(slot)
        return logits

    def _take_lasting_checkpoint(self, slot: Slot) -> None:
        """Add a lasting checkpoint. The first stays, as it is likely to end a system prompt, and so do the latest."""
        slot.planned_checkpoints.remove(slot.computed)
        slot.checkpoints = self._with_checkpoint(slot, lasting=True)
        del slot.checkpoints[1 : 1 - _MAX_LASTING_CHECKPOINTS]

    def _with_checkpoint(self, slot: Slot, *, lasting: bool) -> list[StateCheckpoint]:
        """Return the slot's lasting checkpoints, followed by one of its present state."""
        earlier = [saved for saved in slot.checkpoints if saved.lasting]
        if slot.computed == (earlier[-1].length if earlier else 0):
            return earlier
        return [*earlier, StateCheckpoint(slot.computed, self._fixed.save(slot), lasting)]

    def unbind(self) -> None:
        self._bindings.clear()

    def _binding(self, first: int, count: int, past_buffer: int) -> Binding:
        if (binding := self._bindings.get((first, count, past_buffer))) is None:
            binding = Binding(self.session, first, count)
            for kind in self._kinds:
                kind.bind(binding, past_buffer)
            self._bindings[first, count, past_buffer] = binding
        return binding

    def _reserve(self, room: int, length: int) -> None:
        """Make the buffers hold at least `room` slots of `length` positions."""
        if room <= self._room and (length <= self._capacity or not self._grows):
            return
        capacity = self._capacity
        if length > capacity and self._grows:
            capacity = min(-(-max(length, capacity * 5 // 4) // _GROWTH) * _GROWTH, self.manifest.context_length)
        if self.session.memory[0] == "cpu":  # Spare slots cost nothing there, and save copying.
            room = 1 << (room - 1).bit_length()
        room = max(room, self._room)
        self.unbind()
        for kind in self._kinds:
            kind.grow(room, capacity, self._slots)
        self._room, self._capacity = room, capacity

    def _gather(self, slots: list[Slot]) -> list[Slot]:
        """Make the slots adjacent and read the same buffers, so that they fit one binding. Return them in order."""
        taken = {slot.index for slot in slots}
        self._reserve(max(taken) + 1, 1)
        if max(taken) - min(taken) >= len(slots):
            strays = [slot for slot in slots if slot.index >= len(slots)]
            for slot, index in zip(strays, sorted(set(range(len(slots))) - taken), strict=True):
                self._move({slot: index} | {other: slot.index for other in self._slots if other.index == index})
        past_buffer = int(2 * sum(slot.past_buffer for slot in slots) > len(slots))
        for slot in slots:
            if slot.past_buffer != past_buffer:
                self._fixed.switch_buffer(slot, past_buffer)
        return sorted(slots, key=lambda slot: slot.index)

    def _move(self, targets: dict[Slot, int]) -> None:
        try:
            for kind in self._kinds:
                kind.move(targets)
        except BaseException:  # They are half moved, so their tokens will be computed again.
            for slot in targets:
                slot.computed, slot.aligned, slot.checkpoints = 0, 0, []
            raise
        for slot, index in targets.items():
            slot.index = index
