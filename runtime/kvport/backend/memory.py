"""Allocates the buffers of the cache, on the host or on a GPU."""

import math
import mmap
from abc import ABC, abstractmethod
from contextlib import suppress

import numpy as np

from kvport.backend.session import Session, ort

Shape = tuple[int, int, int, int]

_HUGE_PAGE = 2 << 20


class Buffer(ABC):
    """An array [slots, heads, capacity, width] that starts as zeros, and that passes bind by its address."""

    address: int

    def __init__(self, shape: Shape, dtype: str) -> None:
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.slot_bytes = math.prod(shape[1:]) * self.dtype.itemsize

    @abstractmethod
    def read(self, index: int, length: int) -> np.ndarray:
        """Return a slot's first positions, [heads, length, width]. The result may be a view."""

    @abstractmethod
    def write(self, index: int, values: np.ndarray) -> None:
        """Set a slot's first positions."""

    @abstractmethod
    def discard(self, index: int) -> None:
        """Let the system have a slot's memory back, as its values are no longer needed."""


def allocate(session: Session, shape: Shape, dtype: str) -> Buffer:
    """Make a buffer on the device that holds the session's cache."""
    try:
        if session.memory[0] == "cpu":
            return HostBuffer(shape, dtype)
        return DeviceBuffer(session, shape, dtype)
    except (OSError, RuntimeError) as error:
        raise session.out_of_memory() from error


class HostBuffer(Buffer):
    """A buffer of mapped pages, which cost nothing until they are written. A slot takes only what its sequence needs.

    A buffer for one sequence is nearly full, and so gets huge pages, which attention reads faster.
    """

    def __init__(self, shape: Shape, dtype: str) -> None:
        super().__init__(shape, dtype)
        size = shape[0] * self.slot_bytes
        huge = size // _HUGE_PAGE * _HUGE_PAGE if shape[0] == 1 else 0
        # Linux aligns a mapping to huge pages if its size is a multiple of theirs.
        self._pages = mmap.mmap(-1, huge + _HUGE_PAGE if huge else size, access=mmap.ACCESS_COPY)
        self._advise("MADV_HUGEPAGE", 0, huge)
        self._advise("MADV_NOHUGEPAGE", huge, len(self._pages) - huge)  # One position would take 2 MiB.
        self.array = np.frombuffer(self._pages, dtype, math.prod(shape)).reshape(shape)
        self.address = self.array.ctypes.data

    def read(self, index: int, length: int) -> np.ndarray:
        return self.array[index, :, :length]

    def write(self, index: int, values: np.ndarray) -> None:
        self.array[index, :, : values.shape[1]] = values

    def discard(self, index: int) -> None:
        start = -(-index * self.slot_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (index + 1) * self.slot_bytes // mmap.PAGESIZE * mmap.PAGESIZE
        if start < end:
            self._advise("MADV_DONTNEED", start, end - start)

    def _advise(self, advice: str, start: int, size: int) -> None:
        if hasattr(mmap, advice):  # Not every system knows it,
            with suppress(OSError):  # and a kernel that is built without huge pages refuses advice on them.
                self._pages.madvise(getattr(mmap, advice), start, size)


class DeviceBuffer(Buffer):
    """A buffer in a GPU's memory. Only the positions that are asked for pass through the host."""

    def __init__(self, session: Session, shape: Shape, dtype: str) -> None:
        super().__init__(shape, dtype)
        self._session = session
        self.value = ort.OrtValue.ortvalue_from_numpy(HostBuffer(shape, dtype).array, *session.memory)
        self.address = self.value.data_ptr()

    def read(self, index: int, length: int) -> np.ndarray:
        binding = self._session.graph.io_binding()
        return np.stack([self._view(binding, index, head, length).numpy() for head in range(self.shape[1])])

    def write(self, index: int, values: np.ndarray) -> None:
        binding = self._session.graph.io_binding()
        for head, own in enumerate(values):
            self._view(binding, index, head, len(own)).update_inplace(np.ascontiguousarray(own))

    def discard(self, index: int) -> None:
        """Do nothing: a GPU's allocation cannot be returned in part."""

    def _view(self, binding: ort.IOBinding, index: int, head: int, length: int) -> ort.OrtValue:
        """Return a tensor on one head's first positions. Binding an output is Python's only way to make a view."""
        address = self.address + index * self.slot_bytes + head * self.slot_bytes // self.shape[1]
        binding.bind_output("logits", *self._session.memory, self.dtype.type, (length, self.shape[3]), address)
        return binding.get_outputs()[0]
