"""The buffers that hold keys and values between steps. Past and present are the same memory."""

import math
import mmap
from collections.abc import Sequence

import numpy as np

from kvport.backend.session import Session, ort

STEP = 256
"""Buffers grow by at least this many positions."""


class StateBuffers:
    """One buffer [slots, heads, capacity, width] for each state, where the provider computes."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._states = session.manifest.states
        self._device = (session.placement.provider.memory, session.placement.device_id)
        self._bindings: dict[tuple[int, int], ort.IOBinding] = {}
        self._inputs = _Inputs(1, 1)
        self._release()

    def trim(self) -> None:
        """Give memory back, unless there is no more than the next sequence will need."""
        if self._slots > 1 or self._capacity > STEP:
            self._release()

    def _release(self) -> None:
        self._bindings.clear()
        self._slots = self._capacity = 0
        self._values: list[ort.OrtValue] = []

    def reserve(self, slots: int, length: int) -> None:
        if slots <= self._slots and length <= self._capacity:
            return
        slots, capacity = max(slots, self._slots), max(self._capacity, 1)
        if length > self._capacity:
            capacity = min(-(-max(length, capacity * 5 // 4) // STEP) * STEP, self._session.manifest.context_length)
        self._bindings.clear()
        # All are allocated before any is replaced, so running out of memory loses nothing.
        grown = [_fresh_zeros((slots, state.heads, capacity, state.width), state.dtype) for state in self._states]
        for index, array in enumerate(grown):
            if index < len(self._values):
                array[: self._slots, :, : self._capacity] = self._values[index].numpy()
            self._values[index : index + 1] = [ort.OrtValue.ortvalue_from_numpy(array, *self._device)]
        self._slots, self._capacity = slots, capacity

    def read(self, slot: int, length: int) -> list[np.ndarray]:
        return [value.numpy()[slot, :, :length].copy() for value in self._values]

    def write(self, slot: int, states: Sequence[np.ndarray]) -> None:
        for value, state in zip(self._values, states, strict=True):
            array = value.numpy()  # A view of CPU memory, and a copy of any other.
            array[slot, :, : state.shape[1]] = state
            if array.ctypes.data != value.data_ptr():
                value.update_inplace(array)

    def run(self, first_slot: int, tokens: Sequence[Sequence[int]], pasts: list[int], keep: int) -> np.ndarray:
        """One pass over adjacent slots, which hold `pasts` positions each. Gives logits [rows, keep, width]."""
        rows, length = len(tokens), len(tokens[0])
        total = max(pasts) + length
        self.reserve(first_slot + rows, total)
        inputs = self._inputs = self._inputs if self._inputs.shape == (rows, length) else _Inputs(rows, length)
        binding = self._binding(first_slot, rows)
        inputs.bind(binding, tokens, pasts, keep)
        mask = np.empty((rows, total), np.int64)
        mask.fill(1)
        for row, past in enumerate(pasts):
            if past + length < total:
                mask[row, past + length :] = 0
        binding.bind_cpu_input("attention_mask", mask)
        logits = np.empty((rows, keep, self._session.logits_width), np.float32)
        binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self._session.graph.run_with_iobinding(binding)
        return logits

    def _binding(self, first_slot: int, rows: int) -> ort.IOBinding:
        """Binding every state costs as much as a layer does, so it is done once for each range of slots."""
        if (first_slot, rows) not in self._bindings:
            binding = self._session.graph.io_binding()
            for state, value in zip(self._states, self._values, strict=True):
                shape = (rows, state.heads, self._capacity, state.width)
                address = value.data_ptr() + first_slot * value.tensor_size_in_bytes() // self._slots
                binding.bind_input(state.input, *self._device, np.dtype(state.dtype).type, shape, address)
                binding.bind_output(state.output, *self._device, np.dtype(state.dtype).type, shape, address)
            self._bindings[first_slot, rows] = binding
        return self._bindings[first_slot, rows]


def _fresh_zeros(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Straight from the system: aligned for vector loads, free until written to, and given back when dropped."""
    pages = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, dtype).reshape(shape)


class _Inputs:
    """Filled in place from step to step. A pass leaves the processor's caches cold, so each call here costs."""

    def __init__(self, rows: int, length: int) -> None:
        self.shape = (rows, length)
        self._ids, self._positions, self._keep = (np.zeros(shape, np.int64) for shape in (self.shape, self.shape, 1))
        arrays = {"input_ids": self._ids, "position_ids": self._positions, "logits_to_keep": self._keep}
        self._values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}

    def bind(self, binding: ort.IOBinding, tokens: Sequence[Sequence[int]], pasts: list[int], keep: int) -> None:
        self._ids[:] = tokens
        self._positions[:] = [list(range(past, past + self.shape[1])) for past in pasts]
        self._keep[0] = keep
        for name, value in self._values.items():  # Binding is what copies them to a GPU.
            binding.bind_ortvalue_input(name, value)
