"""Holds a cache's memory: one set of buffers for the states that grow, and one for those of fixed size."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from kvport.backend.binding import Binding
from kvport.backend.memory import Buffer, Shape, allocate
from kvport.backend.session import Session
from kvport.cache.base import Slot
from kvport.format.manifest import State


class StateBuffers(ABC):
    """The buffers of a file's states of one kind, for all slots. A slot's part holds its `computed` tokens."""

    def __init__(self, session: Session, states: list[State]) -> None:
        self._session = session
        self._states = states
        self._layout: list[tuple[Shape, str]] = []
        self.buffers: list[Buffer] = []

    def grow(self, slots: int, capacity: int, held: Collection[Slot]) -> None:
        """Make room for `slots` slots of `capacity` positions, and keep the contents of the `held` ones.

        Nothing is replaced until all is allocated, so running out of memory loses nothing.
        """
        if (layout := self._lay_out(slots, capacity)) == self._layout:
            return
        larger = [allocate(self._session, shape, dtype) for shape, dtype in layout]
        for old, new in zip(self.buffers, larger, strict=False):
            for slot in held:
                if slot.computed:
                    new.write(slot.index, old.read(slot.index, self._length(slot)))
                    old.discard(slot.index)
        self.buffers, self._layout = larger, layout

    def release(self) -> None:
        """Free all the memory."""
        self.buffers, self._layout = [], []

    def move(self, targets: Mapping[Slot, int]) -> None:
        """Move each slot's values to its target index. The caller then updates `Slot.index`."""
        for buffer in self.buffers:
            held = {slot: buffer.read(slot.index, self._length(slot)).copy() for slot in targets if slot.computed}
            for slot in held:
                buffer.discard(slot.index)
            for slot, values in held.items():
                buffer.write(targets[slot], values)

    def save(self, slot: Slot) -> list[np.ndarray]:
        """Copy out a slot's values, one array for each state."""
        return [buffer.read(slot.index, self._length(slot)).copy() for buffer in self._current(slot.past_buffer)]

    def restore(self, slot: Slot, saved: Sequence[np.ndarray]) -> None:
        """Write back what `save` returned, up to the slot's `computed` length."""
        for buffer, values in zip(self._current(slot.past_buffer), saved, strict=True):
            buffer.write(slot.index, values[:, : self._length(slot)])

    @abstractmethod
    def reset(self, slot: Slot) -> None:
        """Make the slot ready for the first token of a sequence."""

    @abstractmethod
    def trim(self, slot: Slot, length: int) -> int:
        """Return the states to `length` tokens, or the nearest possible length below. Return that length."""

    @abstractmethod
    def bind(self, binding: Binding, past_buffer: int) -> None:
        """Bind the buffers as the past and the present of a pass."""

    @abstractmethod
    def _lay_out(self, slots: int, capacity: int) -> list[tuple[Shape, str]]:
        """Return the shape and the dtype of each buffer."""

    @abstractmethod
    def _length(self, slot: Slot) -> int:
        """Return how much of a buffer's third axis the slot fills."""

    @abstractmethod
    def _current(self, past_buffer: int) -> list[Buffer]:
        """Return the buffer that a pass reads, for each state."""


class GrowingBuffers(StateBuffers):
    """States with an entry for each position, such as the KV cache. Past and present share one buffer."""

    def reset(self, slot: Slot) -> None:
        """Give back the slot's memory. Its old values would do no harm: no pass reads past a sequence's length."""
        for buffer in self.buffers:
            if buffer.shape[0] > 1 and slot.index < buffer.shape[0]:
                buffer.discard(slot.index)

    def trim(self, slot: Slot, length: int) -> int:
        return length

    def bind(self, binding: Binding, past_buffer: int) -> None:
        for state, buffer in zip(self._states, self.buffers, strict=True):
            binding.bind_state((state.input, state.output), buffer.shape[1:], buffer, buffer)

    def _lay_out(self, slots: int, capacity: int) -> list[tuple[Shape, str]]:
        return [((slots, state.heads, capacity, state.width), state.dtype) for state in self._states]

    def _length(self, slot: Slot) -> int:
        return slot.computed

    def _current(self, past_buffer: int) -> list[Buffer]:
        return self.buffers


class FixedBuffers(StateBuffers):
    """Windows and recurrent states. Every pass overwrites them, so they can be trimmed only to a checkpoint.

    A state that cannot be updated in place is double-buffered: its two buffers swap roles after each pass.
    """

    def __init__(self, session: Session, states: list[State]) -> None:
        super().__init__(session, states)
        self._doubled = [state for state in states if not state.in_place]
        self.double_buffered = bool(self._doubled)

    def reset(self, slot: Slot) -> None:
        for buffer in self._current(slot.past_buffer):
            buffer.write(slot.index, np.zeros(buffer.shape[1:], buffer.dtype))

    def trim(self, slot: Slot, length: int) -> int:
        if not self._states:
            return length
        slot.checkpoints = [saved for saved in slot.checkpoints if saved.length <= length]
        if not slot.checkpoints:
            return 0
        self.restore(slot, slot.checkpoints[-1].states)
        return slot.checkpoints[-1].length

    def switch_buffer(self, slot: Slot, past_buffer: int) -> None:
        """Copy the slot's past into its other buffer. Slots that share a pass must all read the same one."""
        for old, new in zip(self._current(slot.past_buffer), self._current(past_buffer), strict=True):
            if old is not new:
                new.write(slot.index, old.read(slot.index, 1))
        slot.past_buffer = past_buffer

    def bind(self, binding: Binding, past_buffer: int) -> None:
        for state, past, present in zip(
            self._states, self._current(past_buffer), self._current(1 - past_buffer), strict=True
        ):
            binding.bind_state((state.input, state.output), state.shape, past, present)

    def _lay_out(self, slots: int, capacity: int) -> list[tuple[Shape, str]]:
        return [((slots, 1, 1, state.size), state.dtype) for state in (*self._states, *self._doubled)]

    def _length(self, slot: Slot) -> int:
        return 1

    def _current(self, past_buffer: int) -> list[Buffer]:
        seconds = iter(self.buffers[len(self._states) :])
        pairs = zip(self._states, self.buffers, strict=False)
        return [next(seconds) if past_buffer and not state.in_place else first for state, first in pairs]
