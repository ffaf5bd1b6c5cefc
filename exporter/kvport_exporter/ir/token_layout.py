"""Finds the batch and position axes of a tensor, however the model's code has arranged them."""

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.sizes import BATCH, LENGTH, Shape, Size, axes_with, has, product, quotient, resolve_shape


class TokenLayout:
    """Converts between any shape that has one place for each token and [batch, length, channels].

    In an axis that they share, sequences come first, then positions, then channels.
    """

    def __init__(self, shape: Shape, batch: Size) -> None:
        """`batch` is BATCH, or 1 in a graph that takes one sequence."""
        self.shape = shape
        self.batch = batch
        parts = [factor for size in shape for factor in _factors(size)]
        self._split = tuple(parts if BATCH in parts else [1, *parts])
        rest = [axis for axis, size in enumerate(self._split) if isinstance(size, int)]
        first = axes_with(self._split, BATCH) or [rest.pop(0)]
        length = [axis for axis, size in enumerate(self._split) if size == LENGTH]
        self._order = [*first, *length, *rest]
        if (len(first), len(length), len(self._order)) != (1, 1, len(self._split)) or self._split[first[0]] != batch:
            raise Unsupported(f"a tensor of shape {list(shape)} has no single place for each token")
        self.channels: tuple[int, ...] = tuple(self._split[axis] for axis in rest)
        self.width: int = product(self.channels)

    def to_tokens(self, x: Node) -> Node:
        """Rearrange a tensor of this layout as [batch, length, channels]."""
        return build.reshape(
            build.permute(build.reshape(x, self._split), self._order), (self.batch, LENGTH, self.width)
        )

    def from_tokens(self, x: Node) -> Node:
        """Rearrange [batch, positions, channels] as this layout, for any number of positions."""
        length = x.shape[1]
        inverse = sorted(range(len(self._order)), key=self._order.__getitem__)
        split = build.permute(build.reshape(x, (self.batch, length, *self.channels)), inverse)
        return build.reshape(split, resolve_shape(self.shape, {LENGTH: length}))


def _factors(size: Size) -> list[Size]:
    symbols = [part for part in (BATCH, LENGTH) if has(size, part)]
    return [*symbols, quotient(size, product(tuple(symbols)))]
