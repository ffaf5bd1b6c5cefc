"""Defines the base class of all operators. A graph is its output node, and a node never changes."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Protocol, Self, dataclass_transform

import torch
from torch import Tensor

from kvport_exporter.ir.sizes import Shape, Size, is_symbolic, resolve


class Origin(str):
    """The torch operator and source line that made a node, as text for messages, and the loop that it was made in."""

    loop: Hashable = None


ORIGIN: ContextVar[str] = ContextVar("origin", default="")
"""The torch operator and source line being recorded."""


@contextmanager
def made_at(origin: str) -> Iterator[None]:
    """Give this origin to the nodes that the block makes."""
    token = ORIGIN.set(origin)
    try:
        yield
    finally:
        ORIGIN.reset(token)


class Values(Protocol):
    """Gives an operator's `compute` the values of its inputs and sizes."""

    def __call__(self, node: "Node") -> Tensor: ...
    def stored(self, node: "Node") -> Any:
        """Return a node's value without widening it to float64, which would copy a whole embedding."""

    def size(self, size: Size) -> Any:
        """Return the concrete value of a size."""

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the type to compute in, in place of this one."""

    def body(self, results: tuple["Node", ...], arguments: Mapping["Node", Tensor]) -> list[Tensor]:
        """Compute one iteration of a scan's body from its arguments."""


@dataclass_transform(eq_default=False, frozen_default=True)
class Node:
    """One operator applied to its inputs.

    A subclass declares an operator: its fields, its shape rule `infer`, and its meaning in torch, `compute`.
    """

    field_names: ClassVar[tuple[str, ...]]
    shape: Shape
    dtype: torch.dtype
    inputs: tuple["Node", ...]
    """The nodes among the fields, in order."""
    origin: str
    """The torch operator and the line of the model's code."""
    data_dependent: bool
    """Whether the value depends on the token ids."""
    field_values: tuple
    """The values of the fields, in order."""
    unbound: frozenset["Node"]
    """For a node inside a scan's body, the arguments of the body that it depends on."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)
        cls.field_names = tuple(field.name for field in fields(cls))  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        field_values = tuple([self.__dict__[name] for name in self.field_names])
        inputs = tuple([leaf for leaf in leaves(field_values) if isinstance(leaf, Node)])
        unbound = [node.unbound for node in inputs if node.unbound]
        self.__dict__.update(
            field_values=field_values,
            inputs=inputs,
            origin=ORIGIN.get() or next((node.origin for node in inputs if node.origin), ""),
            data_dependent=any(node.data_dependent for node in inputs),
            unbound=frozenset().union(*unbound) if unbound else _NONE,
        )
        self.__dict__["shape"], self.__dict__["dtype"] = self.infer()

    def infer(self) -> tuple[Shape, torch.dtype]:
        """Return the shape and type of the result."""
        raise NotImplementedError

    def compute(self, value: Values) -> Any:
        """Compute the result in torch."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {list(self.shape)} {self.origin}>"

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def operands(self) -> tuple["Node", ...]:
        """What must be computed before this node. That leaves out a body, and takes in what the body refers to."""
        return self.inputs

    @property
    def location(self) -> str:
        """The node's origin for use in a message, or else its operator's name."""
        return self.origin or type(self).__name__

    @property
    def loop(self) -> Hashable:
        """The Python loop or recursion over the length that made this node, or None. Equal for all its iterations."""
        return getattr(self.origin, "loop", None)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these fields changed."""
        return self.with_fields(changes.get(name, self.__dict__[name]) for name in self.field_names)

    def with_fields(self, values: Iterable[Any]) -> Self:
        """Return a node of the same operator and origin, with these values for all its fields."""
        return type(self)(*values).at(self.origin)

    def with_inputs(self, change: Callable[["Node"], "Node"]) -> Self:
        """Return the node with `change` applied to each input, or itself if none changes."""
        changed = {node: change(node) for node in self.inputs}
        if all(new is old for old, new in changed.items()):
            return self
        return self.with_fields(map_leaves(self.field_values, lambda x: changed[x] if isinstance(x, Node) else x))

    def with_sizes(self, values: Mapping[Size, Size]) -> Self:
        """Return the node with these values for the symbols in its own fields."""
        if not any(map(is_symbolic, leaves(self.field_values))):
            return self
        return self.with_fields(map_leaves(self.field_values, lambda leaf: resolve(leaf, values)))

    def at(self, origin: str) -> Self:
        """Set the origin of a node that was just made, and return the node."""
        self.__dict__["origin"] = origin or self.origin
        return self


_NONE: frozenset[Node] = frozenset()
_NESTED = (tuple, list)


def leaves(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the items of nested tuples and lists."""
    for value in values:
        if isinstance(value, _NESTED):
            yield from leaves(value)
        else:
            yield value


def map_leaves(values: Iterable[Any], change: Callable[[Any], Any]) -> tuple:
    """Apply `change` to the items of nested tuples and lists, and return them as nested tuples."""
    return tuple([map_leaves(value, change) if isinstance(value, _NESTED) else change(value) for value in values])
