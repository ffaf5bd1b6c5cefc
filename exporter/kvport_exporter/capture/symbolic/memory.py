"""Turns in-place writes into new nodes. A write gives a tensor's memory a new node, and a view passes that on to its
base.

    y = x[:, 1:]            %1 = Narrow(x=%0, axis=1, start=1, stop=T)
    y.mul_(2)               %2 = Binary(kind=mul, a=%1, b=2)
    return x                %4 = Concat(parts=[Narrow(x=%0, axis=1, start=0, stop=1), %2], axis=1)

So the graph has no mutation. After a write that is not modelled, the tensors that it may have changed cannot be read.
"""

from collections.abc import Callable

import torch

from kvport_exporter.capture.symbolic.frames import source_line
from kvport_exporter.capture.symbolic.guards import GUARDS, Lengths, refusal
from kvport_exporter.ir import build
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import (
    Arange,
    Concat,
    DynamicSlice,
    Expand,
    Narrow,
    Permute,
    Reshape,
    Scalar,
    ScatterND,
    Take,
)
from kvport_exporter.ir.sizes import Size, is_symbolic, product


class Memory:
    """The contents of a tensor that is not a view."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._writes = 0
        self._invalidated_at = ""
        self._known_at: Lengths | None = None

    def read(self) -> Node:
        """Return the node of the current contents. Raises Unsupported if they are unknown."""
        if self._invalidated_at:
            raise refusal(f"{self._invalidated_at} writes to memory that tensors share in a way that is not modelled")
        if self._known_at is not None:
            _keep_to(self._known_at)
        return self._node

    def write(self, value: Node) -> None:
        """Replace the contents."""
        self._node = value
        self._writes += 1

    def invalidate(self) -> None:
        """Mark the contents as unknown, so that a later read is refused."""
        self._invalidated_at = source_line()
        self._writes += 1

    def known_only_at(self, lengths: Lengths) -> None:
        """Note that at other lengths a write would have reached these contents, or missed them.

        A later read then restricts the run to `lengths`.
        """
        root = self.root
        root._known_at = lengths if root._known_at is None else root._known_at & lengths

    @property
    def writes(self) -> int:
        """A count that grows whenever the contents may have changed."""
        return self._writes

    @property
    def root(self) -> "Memory":
        """The memory that this one may be a view of, or itself."""
        return self


class View(Memory):
    """A view whose node is one operator on its base's: a layout, a slice, or the entries at distinct indices."""

    def __init__(self, node: Node, base: Memory) -> None:
        super().__init__(node)
        self._base = base
        self._base_node = base.read()

    def read(self) -> Node:
        if (current := self._base.read()) is not self._base_node:
            self._node, self._base_node = self._of(current), current
        return self._node

    def write(self, value: Node) -> None:
        self._base.write(_written_back(self.read(), value))

    def invalidate(self) -> None:
        self._base.invalidate()

    @property
    def writes(self) -> int:
        return self._base.writes

    @property
    def root(self) -> Memory:
        return self._base.root

    def _of(self, base: Node) -> Node:
        return self._node.replace(x=base)


class ComputedView(View):
    """A view that takes several operators, such as `unfold`. It follows its base, and a write to it is not modelled."""

    def __init__(self, node: Node, base: Memory, compute: Callable[[Node], Node]) -> None:
        super().__init__(node, base)
        self._compute = compute

    def write(self, value: Node) -> None:
        self.invalidate()

    def _of(self, base: Node) -> Node:
        return self._compute(base)


class ViewOrCopy(Memory):
    """The result of `reshape` or `contiguous`, a view if the strides allow it. Only a write makes that matter."""

    def __init__(self, node: Node, base: Memory, is_view: Callable[[], tuple[bool | None, Lengths]]) -> None:
        """`is_view` gives the answer, or None where it cannot tell, and the lengths for which that holds."""
        super().__init__(node)
        self._base = base
        self._base_shape = base.read().shape
        self._writes_seen = base.writes
        self._is_view = is_view

    def read(self) -> Node:
        if self._base.writes != self._writes_seen:
            self._follow()
        return super().read()

    def write(self, value: Node) -> None:
        is_view, lengths = self._is_view()
        super().write(value)
        if is_view:
            self._base.write(build.reshape(value, self._base_shape))
        elif is_view is None:
            self._base.invalidate()
        self._writes_seen = self._base.writes
        if not lengths[1:].all():
            self.known_only_at(lengths)

    def invalidate(self) -> None:
        super().invalidate()
        if self._is_view()[0] is not False:
            self._base.invalidate()

    @property
    def writes(self) -> int:
        return self._writes + self._base.writes

    @property
    def root(self) -> Memory:
        return self._base.root

    def _follow(self) -> None:
        is_view, lengths = self._is_view()
        _keep_to(lengths)
        if is_view is None:
            super().invalidate()
        elif is_view:
            self._node = build.reshape(self._base.read(), self._node.shape)
        self._writes_seen = self._base.writes


def _keep_to(lengths: Lengths) -> None:
    if guards := GUARDS.get(None):
        guards.require(lengths)
        guards.by_strides &= lengths


def _written_back(view: Node, value: Node) -> Node:
    """Return the base of `view`, with `value` in the view's place."""
    match view:
        case Permute():
            return Permute(value, tuple(sorted(range(view.rank), key=view.order.__getitem__)))
        case Expand() if product(view.shape) != product(view.x.shape):
            raise refusal(f"{source_line()} writes to a broadcast tensor")
        case Reshape() | Expand():
            return Reshape(value, view.x.shape)
        case Narrow(x=base, axis=axis, step=1):
            before, after = _parts(base, axis, 0, view.start), _parts(base, axis, view.stop, base.shape[axis])
            return Concat((*before, value, *after), axis)
    assert isinstance(view, Narrow | DynamicSlice | Take)
    base, axis = view.x, view.axis
    size = base.shape[axis]
    if isinstance(view, Narrow) and is_symbolic(size) and GUARDS.get().escapes:  # As in a scan over a tree.
        size, start, stop = (GUARDS.get().escape(one) for one in (size, view.start, view.stop))
        view = view.replace(start=start, stop=stop)
    places = view.replace(x=Arange(size), axis=0)
    address = build.reshape(places, (*places.shape, 1))
    if not isinstance(view, Narrow):
        values = build.move(value, axis, 0) if places.rank else value
        return build.move(ScatterND(build.move(base, axis, 0), address, values), 0, axis)
    behind = build.add(Arange(places.shape[0]), Scalar(size, torch.int64))
    return Take(Concat((base, value), axis), axis, ScatterND(Arange(size), address, behind))


def _parts(x: Node, axis: int, start: Size, stop: Size) -> list[Node]:
    """Return a slice as whole parts of `x` where it can, so that a loop's writes end as one concatenation."""
    parts = list(x.parts) if isinstance(x, Concat) and x.axis == axis else [x]
    whole: list[Node] = []
    while len(parts) > 1 and isinstance(size := parts[0].shape[axis], int):
        if _at_least(start, size):
            start, stop = start - size, stop - size
            del parts[0]
        elif start == 0 and (_at_least(stop, size) or stop == sum(part.shape[axis] for part in parts)):
            stop -= size
            whole.append(parts.pop(0))
        else:
            break
    return whole if start == stop else [*whole, build.narrow(build.concat(parts, axis), axis, start, stop)]


def _at_least(size: Size, number: int) -> bool:
    return isinstance(size, int) and size >= number
