"""Defines the tensors that a model sees while it is traced. They have a shape and a node, and no values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from kvport_exporter.capture.symbolic.guards import GUARDS, Guards
from kvport_exporter.capture.symbolic.memory import Memory, View
from kvport_exporter.capture.symbolic.sym_numbers import unwrap, wrap
from kvport_exporter.capture.symbolic.torch_internals import (
    DisableTorchFunction,
    no_torch_function,
    outside_tracing,
    wrapper_subclass,
)
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.node import Node, map_leaves
from kvport_exporter.ir.sizes import Shape, Size, canonical, is_symbolic, product


@dataclass(eq=False)
class History:
    """The call that made a tensor. `aliasing.py` repeats such calls on real tensors, to learn their strides."""

    shape: Shape
    dtype: torch.dtype
    memory: Memory
    real: Tensor | None = None
    """For a weight or a buffer, the tensor itself."""
    function: Callable[..., Any] | None = None
    args: tuple = ()
    """Each traced tensor among them is given by its history, and so it is among the keywords."""
    keywords: tuple = ()
    result: int = 0
    """Which of the call's tensors it is."""


class TracedTensor(Tensor):
    """A tensor that stands for a node.

    Torch sees it as contiguous. `aliasing.py` finds the strides that the real tensor has, where they matter.
    """

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    memory: Memory
    history: History
    _guards: Guards

    @staticmethod
    def __new__(cls, contents: Node | Memory, base: "TracedTensor | None" = None) -> "TracedTensor":
        """With a `base` it is a view, whose node is one operator on the base's."""
        if isinstance(contents, Node):
            contents = Memory(contents) if base is None else View(contents, base.memory)
        guards, node = GUARDS.get(), contents.read()
        shape, strides = _sizes_and_strides(node.shape, guards)
        tensor = wrapper_subclass(cls, shape, strides, dtype=node.dtype, device=_CPU, storage_size=0)
        tensor.memory, tensor.history, tensor._guards = contents, History(node.shape, node.dtype, contents), guards
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<traced {self.dtype} {list(self.shape)}>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Compute with real values. Only a table that the model kept in a global cache gets here, after its run."""

        def real(leaf: Any) -> Any:
            return (
                leaf.compute()
                if isinstance(leaf, TracedTensor)
                else int(leaf)
                if isinstance(leaf, torch.SymInt)
                else leaf
            )

        return func(*map_leaves(args, real), **(kwargs or {}))

    @property
    def node(self) -> Node:
        """The node of the tensor's current contents."""
        return self.memory.read()

    def become(self, other: "TracedTensor") -> None:
        """Take the other's shape and memory, as `unsqueeze_` does. Views of this tensor keep what they had."""
        with DisableTorchFunction():
            self.data = other
        self.__dict__.update(other.__dict__)

    def compute(self) -> Tensor:
        """Return the real values of a table, at the sizes of its run."""
        with outside_tracing():
            return evaluate(self.node, self._guards.sizes)


_CPU = torch.device("cpu")


@lru_cache(maxsize=1024)
def _sizes_and_strides(shape: Shape, guards: Guards) -> tuple[list, list]:
    strides = [product(shape[axis + 1 :]) for axis in range(len(shape))]
    return [wrap(size, guards) for size in shape], [wrap(stride, guards) for stride in strides]


def forget_sizes() -> None:
    """Clear the cache of symbolic shapes, which refer to a run and through it keep the model alive."""
    _sizes_and_strides.cache_clear()


def node_of(x: Any) -> Node:
    """Return the node of a rule's argument, which is typed as a `Tensor` and is always traced."""
    return x.node


def shape_of(sizes: Any) -> Shape:
    """Return torch's sizes as a shape of the graph."""
    return tuple(map(unwrap, sizes))


def holds(comparison: str, a: Size, b: Size) -> bool:
    """Compare two sizes, and guard on the outcome if they are symbolic."""
    difference = canonical(a - b)
    if is_symbolic(difference):
        return GUARDS.get().test(comparison, difference)
    return getattr(float(difference), f"__{comparison}__")(0)
