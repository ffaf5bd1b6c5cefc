"""The tensors that a model sees while it is traced. They have a shape and a node, and no values."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build, ops
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.node import Node, Op, map_leaves

ORIGIN: ContextVar[str] = ContextVar("origin", default="")
"""The operator and source line being recorded."""
TRACED_LENGTH: ContextVar[int] = ContextVar("traced_length")


class Traced(Tensor):
    """Writing to one gives it a new node, and a view passes that on to its base, so the graph has no mutation."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _node: Node
    _base_tensor: "Traced | None"

    @staticmethod
    def __new__(cls, node: Node, base: "Traced | None" = None) -> "Traced":
        tensor = Tensor._make_wrapper_subclass(cls, node.shape, dtype=node.dtype, device=torch.device("cpu"))
        tensor._node, tensor._base_tensor = node, base
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._node)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only after the trace, by a table that the model kept in a global cache."""
        real = map_leaves(args, lambda leaf: leaf.compute() if isinstance(leaf, Traced) else leaf)
        return func(*real, **(kwargs or {}))

    @property
    def node(self) -> Node:
        base = self._base_tensor
        if base is not None and base.node is not self._node.args[0]:
            self._node = self._node.but(args=(base.node, *self._node.args[1:]))
        return self._node

    def write(self, value: Node) -> None:
        base = self._base_tensor
        if base is None:
            self._node = value
        else:
            base.write(_written_back(self.node, value))

    def compute(self) -> Tensor:
        with _disable_current_modes():
            return evaluate(self.node, {})


def record(op: Op, *args: Any, shape: tuple[int, ...] | None = None) -> Traced:
    """Apply a primitive. Only the first argument of a layout primitive can be aliased."""
    nodes = map_leaves(args, lambda leaf: leaf.node if isinstance(leaf, Traced) else leaf)
    if shape is None:
        shape, dtype = infer(op, map_leaves(nodes, lambda leaf: blank(leaf) if isinstance(leaf, Node) else leaf))
    else:
        dtype = args[0].dtype
    aliased = op in ops.LAYOUT or op is ops.narrow
    return Traced(Node(op, nodes, shape, dtype, ORIGIN.get()), args[0] if aliased else None)


@dataclass(frozen=True)
class Blank:
    shape: tuple[int, ...]
    dtype: torch.dtype


def blank(node: Node) -> Blank:
    return Blank(node.shape, node.dtype)


def on_meta(function: Callable[..., Any], args: tuple) -> Any:
    def empty(leaf: Any) -> Any:
        if isinstance(leaf, torch.device):
            return torch.device("meta")
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta") if isinstance(leaf, Blank) else leaf

    with _disable_current_modes():
        return function(*map_leaves(args, empty))


@lru_cache(maxsize=1 << 14)
def infer(op: Op, args: tuple) -> tuple[tuple[int, ...], torch.dtype]:
    """Layers repeat, so torch's slow shape rules run once for each distinct call."""
    result = on_meta(op, args)
    return tuple(result.shape), result.dtype


def _written_back(view: Node, value: Node) -> Node:
    """The base of `view`, once `value` is in the view's place."""
    base = view.args[0]
    if view.op is ops.permute:
        inverse = tuple(sorted(range(view.rank), key=view.args[1].__getitem__))
        return Node(ops.permute, (value, inverse), base.shape, base.dtype, ORIGIN.get())
    if view.op is not ops.narrow:
        if math.prod(view.shape) != math.prod(base.shape):
            raise Unsupported(f"{ORIGIN.get()} writes to a broadcast tensor")
        return Node(ops.reshape, (value, base.shape), base.shape, base.dtype, ORIGIN.get())
    _, axis, start, stop, step = view.args
    size = base.shape[axis]
    if step == 1:
        parts = (build.narrow(base, axis, 0, start), value, build.narrow(base, axis, stop, size))
        return Node(ops.concat, (parts, axis), base.shape, base.dtype, ORIGIN.get())
    with _disable_current_modes():
        order = torch.arange(size)
        order[start:stop:step] = size + torch.arange(view.shape[axis])
    return build.take(build.concat([base, value], axis), axis, build.constant(order))
