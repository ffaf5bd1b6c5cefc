"""Experts that sort their tokens, read the counts into Python, and cut the sorted tokens into runs.

Every count is read as the same stand-in, so run i is the slice from i to i + 1 stand-ins. It is recorded as the rows
that lie between the real bounds.
"""

from typing import Any

import torch
from torch import Tensor

from kvport_exporter.capture.tensor import ORIGIN, Traced
from kvport_exporter.ir import ops
from kvport_exporter.ir.node import Node


class Segments:
    def __init__(self, counts: Traced, stand_in: int, length: int) -> None:
        self._is_running_total = counts.node.op is ops.cumsum
        self._counts = counts
        self._stand_in = stand_in
        self._length = length
        self._total: int | None = None

    def record(self, operator: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        """None unless the call works on the runs."""
        rules: dict[str, Any] = {
            "slice": self._cut,
            "split_with_sizes": self._split,
            "split": self._split,
            "cat": self._join,
        }
        return rules[operator](*args, **kwargs) if operator in rules else None

    def as_read(self) -> Tensor:
        counts = torch.full(self._counts.shape, self._stand_in, dtype=self._counts.dtype)
        return counts.cumsum(0) if self._is_running_total else counts

    def _cut(
        self, x: Traced, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
    ) -> Tensor | None:
        """None for any other slice."""
        first = max(start or 0, 0)
        index, rest = divmod(first, self._stand_in)
        is_run = not rest and end == first + self._stand_in and index < len(self._counts)
        if not is_run or (dim, step) != (0, 1) or not x.node.dependent or len(x) % self._length:
            return None
        self._total = len(x)
        ends = self._counts if self._is_running_total else self._counts.cumsum(0)
        rows = torch.arange(len(x))
        return x[(rows >= (ends[index - 1] if index else 0)) & (rows < ends[index])]

    def _split(self, x: Traced, sizes: int | list[int], dim: int = 0) -> list[Tensor | None] | None:
        if isinstance(sizes, int) or list(sizes) != [self._stand_in] * len(self._counts):
            return None
        runs = [self._cut(x, dim, index * size, (index + 1) * size) for index, size in enumerate(sizes)]
        return None if runs[0] is None else runs

    def _join(self, parts: list[Traced], dim: int = 0) -> Tensor | None:
        """All the runs together are as many rows as were cut."""
        if self._total is None or dim or [len(part) for part in parts] != [self._stand_in] * len(self._counts):
            return None
        nodes, shape = tuple(part.node for part in parts), (self._total, *parts[0].shape[1:])
        return Traced(Node(ops.concat, (nodes, 0), shape, parts[0].dtype, ORIGIN.get()))
