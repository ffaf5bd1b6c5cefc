"""The tensors that a model sees while it is traced. They have a shape and a node, and no values."""

from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from kvport_exporter.capture.guards import Guards
from kvport_exporter.capture.symbols import unwrap, wrap
from kvport_exporter.capture.torch_internals import no_torch_function, outside_tracing, wrapper_subclass
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.node import ORIGIN, Node, map_leaves
from kvport_exporter.ir.ops import Concat, Constant, Layout, Narrow, Permute, Reshape, Take
from kvport_exporter.ir.sizes import Shape, Size, is_symbolic, plain, product

GUARDS: ContextVar[Guards] = ContextVar("guards")
"""Of the run that is being recorded."""


class Traced(Tensor):
    """Writing to one gives it a new node, and a view passes that on to its base, so the graph has no mutation."""

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    _node: Any
    _base_tensor: "Traced | None"
    _guards: Guards

    @staticmethod
    def __new__(cls, node: Node, base: "Traced | None" = None) -> "Traced":
        """With a `base`, the node is a layout or a slice of the base's."""
        guards = GUARDS.get()
        shape, strides = _sizes_and_strides(node.shape, guards)
        tensor = wrapper_subclass(cls, shape, strides, dtype=node.dtype, device=_CPU, storage_size=0)
        tensor._node, tensor._base_tensor, tensor._guards = node, base, guards
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._node)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only after the trace, by a table that the model kept in a global cache."""

        def real(leaf: Any) -> Any:
            return leaf.compute() if isinstance(leaf, Traced) else int(leaf) if isinstance(leaf, torch.SymInt) else leaf

        return func(*map_leaves(args, real), **(kwargs or {}))

    @property
    def node(self) -> Node:
        base = self._base_tensor
        if base is not None and base.node is not self._node.x:
            self._node = self._node.replace(x=base.node)
        return self._node

    def write(self, value: Node) -> None:
        if self._base_tensor is None:
            self._node = value
        else:
            self._base_tensor.write(_written_back(self.node, value))  # type: ignore[arg-type]

    def compute(self) -> Tensor:
        with outside_tracing():
            return evaluate(self.node, self._guards.sizes)


_CPU = torch.device("cpu")


@lru_cache(maxsize=1024)
def _sizes_and_strides(shape: Shape, guards: Guards) -> tuple[list, list]:
    strides = [product(shape[axis + 1 :]) for axis in range(len(shape))]
    return [wrap(size, guards) for size in shape], [wrap(stride, guards) for stride in strides]


def forget_sizes() -> None:
    """They refer to a run, and through it to the model."""
    _sizes_and_strides.cache_clear()


def node_of(x: Any) -> Node:
    """For rules, whose tensors are all traced."""
    return x.node


def shape_of(sizes: Any) -> Shape:
    return tuple(map(unwrap, sizes))


def holds(comparison: str, a: Size, b: Size) -> bool:
    difference = plain(a - b)
    if is_symbolic(difference):
        return GUARDS.get().test(comparison, difference)
    return getattr(float(difference), f"__{comparison}__")(0)


def _written_back(view: Layout | Narrow, value: Node) -> Node:
    """The base of `view`, once `value` is in the view's place."""
    base = view.x
    if isinstance(view, Permute):
        return Permute(value, tuple(sorted(range(view.rank), key=view.order.__getitem__)))
    if not isinstance(view, Narrow):
        if not isinstance(view, Reshape) and product(view.shape) != product(base.shape):
            raise Unsupported(f"{ORIGIN.get()} writes to a broadcast tensor")
        return Reshape(value, base.shape)
    axis, size = view.axis, base.shape[view.axis]
    if view.step == 1:
        return Concat((*_parts(base, axis, 0, view.start), value, *_parts(base, axis, view.stop, size)), axis)
    size, start, stop = (int(wrap(one, GUARDS.get())) for one in (size, view.start, view.stop))
    with outside_tracing():
        order = torch.arange(size)
        order[start : stop : view.step] = size + torch.arange(len(range(start, stop, view.step)))
    return Take(Concat((base, value), axis), axis, Constant(order))


def _parts(x: Node, axis: int, start: Size, stop: Size) -> list[Node]:
    """A slice as whole parts of `x` where it can be, so that a loop's writes end as one concatenation."""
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
