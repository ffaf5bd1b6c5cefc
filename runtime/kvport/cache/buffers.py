"""The kinds of state. Each knows how to reset, grow, save, restore and go back."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from kvport.backend.binding import Binding
from kvport.backend.memory import Buffer, Shape, allocate
from kvport.backend.session import Session
from kvport.cache.base import Slot
from kvport.format.manifest import State


class Kind(ABC):
    """A file's states of one kind, for every slot. A slot's share of them stands for its `computed` tokens."""

    def __init__(self, session: Session, states: list[State]) -> None:
        self._session = session
        self._states = states
        self._layout: list[tuple[Shape, str]] = []
        self.buffers: list[Buffer] = []

    def grow(self, slots: int, capacity: int, held: Collection[Slot]) -> None:
        """Nothing is replaced until all is allocated and copied, so running out of memory loses nothing."""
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
        self.buffers, self._layout = [], []

    def move(self, targets: Mapping[Slot, int]) -> None:
        for buffer in self.buffers:
            held = {slot: buffer.read(slot.index, self._length(slot)).copy() for slot in targets if slot.computed}
            for slot in held:
                buffer.discard(slot.index)
            for slot, values in held.items():
                buffer.write(targets[slot], values)

    def save(self, slot: Slot) -> list[np.ndarray]:
        return [buffer.read(slot.index, self._length(slot)).copy() for buffer in self._current(slot.side)]

    def restore(self, slot: Slot, saved: Sequence[np.ndarray]) -> None:
        for buffer, values in zip(self._current(slot.side), saved, strict=True):
            buffer.write(slot.index, values[:, : self._length(slot)])

    @abstractmethod
    def reset(self, slot: Slot) -> None:
        """Make it ready for the first token of a sequence."""

    @abstractmethod
    def go_back(self, slot: Slot, length: int) -> int:
        """Go back to `length` tokens, or as little further as can be. Gives the length reached."""

    @abstractmethod
    def bind(self, binding: Binding, side: int) -> None: ...

    @abstractmethod
    def _lay_out(self, slots: int, capacity: int) -> list[tuple[Shape, str]]: ...

    @abstractmethod
    def _length(self, slot: Slot) -> int:
        """How much of a buffer's third axis the slot fills."""

    @abstractmethod
    def _current(self, side: int) -> list[Buffer]:
        """For each state, the buffer that a pass reads."""


class Growing(Kind):
    """An entry for each position, such as keys and values. Past and present are the same memory."""

    def reset(self, slot: Slot) -> None:
        """No pass reads past a sequence's length, so old values do no harm. Their memory is worth giving back."""
        for buffer in self.buffers:
            if buffer.shape[0] > 1 and slot.index < buffer.shape[0]:
                buffer.discard(slot.index)

    def go_back(self, slot: Slot, length: int) -> int:
        return length

    def bind(self, binding: Binding, side: int) -> None:
        for state, buffer in zip(self._states, self.buffers, strict=True):
            binding.bind_state((state.input, state.output), buffer.shape[1:], buffer, buffer)

    def _lay_out(self, slots: int, capacity: int) -> list[tuple[Shape, str]]:
        return [((slots, state.heads, capacity, state.width), state.dtype) for state in self._states]

    def _length(self, slot: Slot) -> int:
        return slot.computed

    def _current(self, side: int) -> list[Buffer]:
        return self.buffers


class Fixed(Kind):
    """Windows and recurrent states, which every pass overwrites. They go back only to a mark.

    One that cannot be updated in place has two buffers, which swap roles at each pass: `Slot.side` says which is past.
    """

    def __init__(self, session: Session, states: list[State]) -> None:
        super().__init__(session, states)
        self._doubled = [state for state in states if not state.in_place]
        self.alternates = bool(self._doubled)

    def reset(self, slot: Slot) -> None:
        for buffer in self._current(slot.side):
            buffer.write(slot.index, np.zeros(buffer.shape[1:], buffer.dtype))

    def go_back(self, slot: Slot, length: int) -> int:
        if not self._states:
            return length
        slot.marks = [mark for mark in slot.marks if mark.length <= length]
        if not slot.marks:
            return 0
        self.restore(slot, slot.marks[-1].states)
        return slot.marks[-1].length

    def turn(self, slot: Slot, side: int) -> None:
        """Slots that share a pass must have their pasts on one side."""
        for old, new in zip(self._current(slot.side), self._current(side), strict=True):
            if old is not new:
                new.write(slot.index, old.read(slot.index, 1))
        slot.side = side

    def bind(self, binding: Binding, side: int) -> None:
        for state, past, present in zip(self._states, self._current(side), self._current(1 - side), strict=True):
            binding.bind_state((state.input, state.output), state.shape, past, present)

    def _lay_out(self, slots: int, capacity: int) -> list[tuple[Shape, str]]:
        return [((slots, 1, 1, state.size), state.dtype) for state in (*self._states, *self._doubled)]

    def _length(self, slot: Slot) -> int:
        return 1

    def _current(self, side: int) -> list[Buffer]:
        seconds = iter(self.buffers[len(self._states) :])
        pairs = zip(self._states, self.buffers, strict=False)
        return [next(seconds) if side and not state.in_place else first for state, first in pairs]
