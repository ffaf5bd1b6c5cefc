"""Declares the general operators that a model is recorded as. `layers.py` and `stateful.py` have the larger ones."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from kvport_exporter.ir.node import Node, Values, map_leaves
from kvport_exporter.ir.packed import Packed
from kvport_exporter.ir.sizes import Shape, Size, broadcast, canonical, quotient, resized

Typed = tuple[Shape, torch.dtype]


class InputIds(Node):
    """The input: token ids [batch, length]."""

    sizes: Shape

    def infer(self) -> Typed:
        self.__dict__["data_dependent"] = True
        return self.sizes, torch.int64


class PositionIds(Node):
    """The second input of a cached graph: each new token's position in its sequence, [batch, length]."""

    sizes: Shape

    def infer(self) -> Typed:
        return self.sizes, torch.int64


class Constant(Node):
    """A weight, or any other tensor that is known at export time."""

    value: Any
    """A tensor or a packed matrix."""

    def infer(self) -> Typed:
        return tuple(self.value.shape), torch.float32 if isinstance(self.value, Packed) else self.value.dtype

    def compute(self, value: Values) -> Tensor:
        return self.value.dequantize() if isinstance(self.value, Packed) else self.value


class Scalar(Node):
    """A Python number, or a formula in the sizes."""

    number: Size
    element: torch.dtype

    def infer(self) -> Typed:
        return (), self.element

    def compute(self, value: Values) -> Tensor:
        return torch.tensor(value.size(self.number), dtype=self.element)


class Arange(Node):
    """The integers from 0 up to `count`."""

    count: Size

    def infer(self) -> Typed:
        return (self.count,), torch.int64

    def compute(self, value: Values) -> Tensor:
        return torch.arange(value.size(self.count))


class Dimension(Node):
    """The size of an axis, as a scalar. It is used for sizes that are data-dependent."""

    x: Node
    axis: int

    def infer(self) -> Typed:
        return (), torch.int64

    def compute(self, value: Values) -> Tensor:
        return torch.tensor(value.stored(self.x).shape[self.axis])


class ControlDependency(Node):
    """Gives `x` unchanged, once `source` has run. That node finds a data-dependent size which the users of `x` need."""

    x: Node
    source: Node

    def infer(self) -> Typed:
        return self.x.shape, self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return value(self.x)


class Opaque(Node):
    """Any other torch operator. It can be evaluated into a table, but not lowered."""

    operator: Any
    arguments: tuple
    keywords: tuple
    output: int | None
    sizes: Shape
    element: torch.dtype

    def infer(self) -> Typed:
        return self.sizes, self.element

    def compute(self, value: Values) -> Tensor:
        arguments, keywords = map_leaves(
            (self.arguments, self.keywords), lambda leaf: value(leaf) if isinstance(leaf, Node) else value.size(leaf)
        )
        result = self.operator(*arguments, **dict(keywords))
        return result if self.output is None else result[self.output]


class Elementwise(Node):
    """The base of elementwise operators. Their inputs broadcast, and have one type, but for `Where`'s condition."""


FLOAT_MATH = frozenset("div exp log sqrt reciprocal sin cos tan atan tanh sigmoid erf".split())
ARITHMETIC = frozenset(
    "add sub mul pow maximum minimum remainder fmod floor_divide neg abs sign relu round floor ceil".split()
)
COMPARISONS = frozenset("eq lt le gt ge isnan isinf".split())
LOGIC = frozenset("logical_and logical_or logical_xor logical_not".split())
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


class Unary(Elementwise):
    """An elementwise function of one tensor."""

    kind: str
    """The name of torch's function, or of one of ACTIVATIONS."""
    x: Node

    def infer(self) -> Typed:
        real = self.x.dtype.to_real() if self.kind in ("real", "imag", "abs") else self.x.dtype
        return self.x.shape, torch.bool if self.kind in COMPARISONS else real

    def compute(self, value: Values) -> Tensor:
        return (ACTIVATIONS.get(self.kind) or getattr(torch, self.kind, None) or getattr(functional, self.kind))(
            value(self.x)
        )


class Binary(Elementwise):
    """An elementwise function of two tensors."""

    kind: str
    """The name of torch's function."""
    a: Node
    b: Node

    def infer(self) -> Typed:
        dtype = self.a.dtype.to_complex() if self.kind == "complex" else self.a.dtype
        return broadcast(self.a.shape, self.b.shape), torch.bool if self.kind in COMPARISONS else dtype

    def compute(self, value: Values) -> Tensor:
        return getattr(torch, self.kind)(value(self.a), value(self.b))


class Where(Elementwise):
    """Takes `chosen` where the condition holds, and `other` elsewhere."""

    condition: Node
    chosen: Node
    other: Node

    def infer(self) -> Typed:
        return broadcast(self.condition.shape, self.chosen.shape, self.other.shape), self.chosen.dtype

    def compute(self, value: Values) -> Tensor:
        return torch.where(value(self.condition), value(self.chosen), value(self.other))


class Cast(Elementwise):
    """Converts to another type."""

    x: Node
    to: torch.dtype

    def infer(self) -> Typed:
        return self.x.shape, self.to

    def compute(self, value: Values) -> Tensor:
        return value(self.x).to(value.dtype(self.to))


class Layout(Node):
    """The base of operators that only rearrange or repeat elements."""

    x: Node


class Reshape(Layout):
    """Gives the same elements another shape."""

    to: Shape

    def infer(self) -> Typed:
        return self.to, self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return value.stored(self.x).reshape([value.size(size) for size in self.to])


class Expand(Layout):
    """Broadcasts to a shape."""

    to: Shape

    def infer(self) -> Typed:
        return self.to, self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return value(self.x).expand([value.size(size) for size in self.to])


class Permute(Layout):
    """Reorders the axes."""

    order: tuple[int, ...]

    def infer(self) -> Typed:
        return tuple(self.x.shape[axis] for axis in self.order), self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return value.stored(self.x).permute(self.order)


class AlongAxis(Node):
    """The base of operators that work along one axis of `x`, and alike at every place on the others."""

    x: Node
    axis: int

    def infer(self) -> Typed:
        return self.x.shape, self.x.dtype

    def index(self, along: Any) -> tuple:
        """Return the subscript that applies `along` to the node's axis."""
        return (slice(None),) * self.axis + (along,)


class Narrow(AlongAxis):
    """A slice whose bounds lie within the axis, and do not depend on the ids."""

    start: Size
    stop: Size
    step: int = 1

    def infer(self) -> Typed:
        count = canonical(self.stop - self.start)
        count = count if self.step == 1 else quotient(count + self.step - 1, self.step)
        return resized(self.x.shape, self.axis, count), self.x.dtype

    def compute(self, value: Values) -> Tensor:
        start, stop = value.size(self.start), value.size(self.stop)
        return value.stored(self.x).narrow(self.axis, start, stop - start)[self.index(slice(None, None, self.step))]


class DynamicSlice(AlongAxis):
    """A slice, as in Python, whose bounds are data-dependent. `count` is the symbol for its size."""

    start: Node
    stop: Node
    count: Size

    def infer(self) -> Typed:
        return resized(self.x.shape, self.axis, self.count), self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return value(self.x)[self.index(slice(int(value(self.start)), int(value(self.stop))))]


class Take(AlongAxis):
    """Picks entries along the axis, which gives way to the axes of `indices`, as in an embedding."""

    indices: Node

    def infer(self) -> Typed:
        return resized(self.x.shape, self.axis, *self.indices.shape), self.x.dtype

    def compute(self, value: Values) -> Tensor:
        x, indices = value.stored(self.x), value(self.indices)
        return x[self.index(indices.reshape(-1))].reshape(resized(x.shape, self.axis, *indices.shape))


class Gather(AlongAxis):
    """Picks one element along the axis for each index, as `torch.gather` does."""

    indices: Node

    def infer(self) -> Typed:
        return self.indices.shape, self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return value(self.x).gather(self.axis, value(self.indices))


class Scatter(AlongAxis):
    """Writes or adds `values` at indices along the axis, as `torch.scatter` and `torch.scatter_add` do."""

    indices: Node
    values: Node
    accumulate: bool

    def compute(self, value: Values) -> Tensor:
        scatter = torch.scatter_add if self.accumulate else torch.scatter
        return scatter(value(self.x), self.axis, value(self.indices), value(self.values))


class Reduce(AlongAxis):
    """Reduces the axis, and keeps it with size 1."""

    kind: Literal["sum", "mean", "prod", "amax", "amin", "argmax", "argmin"]

    def infer(self) -> Typed:
        return resized(self.x.shape, self.axis, 1), torch.int64 if self.kind.startswith("arg") else self.x.dtype

    def compute(self, value: Values) -> Tensor:
        x = value(self.x)
        if not x.shape[self.axis] and self.kind in ("amax", "amin"):  # Of no tokens, as behind a router.
            return x.new_full(resized(x.shape, self.axis, 1), self.kind == "amin")
        return getattr(torch, self.kind)(x, self.axis, keepdim=True)


class Softmax(AlongAxis):
    """The softmax along the axis."""

    def compute(self, value: Values) -> Tensor:
        return value(self.x).softmax(self.axis)


class Cumsum(AlongAxis):
    """The cumulative sum along the axis."""

    def compute(self, value: Values) -> Tensor:
        return value(self.x).cumsum(self.axis, dtype=value.dtype(self.dtype))


class TopIndices(AlongAxis):
    """The indices of the `count` largest or smallest entries, in order. Of equal entries, the earlier comes first."""

    count: Size
    largest: bool

    def infer(self) -> Typed:
        return resized(self.x.shape, self.axis, self.count), torch.int64

    def compute(self, value: Values) -> Tensor:
        order = value(self.x).sort(dim=self.axis, descending=self.largest, stable=True).indices
        return order.narrow(self.axis, 0, value.size(self.count))


class Fourier(AlongAxis):
    """The discrete transform of complex numbers that are held as pairs on the last axis."""

    inverse: bool

    def compute(self, value: Values) -> Tensor:
        transform = torch.fft.ifft if self.inverse else torch.fft.fft
        return torch.view_as_real(transform(torch.complex(*value(self.x).unbind(-1)), dim=self.axis))


class Concat(Node):
    """Joins tensors along an axis."""

    parts: tuple[Node, ...]
    axis: int

    def infer(self) -> Typed:
        total = sum(part.shape[self.axis] for part in self.parts)
        return resized(self.parts[0].shape, self.axis, total), self.parts[0].dtype

    def compute(self, value: Values) -> Tensor:
        return torch.cat([value(part) for part in self.parts], self.axis)


class GatherND(Node):
    """Picks entries of `x`. The last axis of `indices` addresses its leading axes."""

    x: Node
    indices: Node

    def infer(self) -> Typed:
        return self.indices.shape[:-1] + self.x.shape[self.indices.shape[-1] :], self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return value.stored(self.x)[value(self.indices).unbind(-1)]


class ScatterND(Node):
    """Replaces the entries of `x` that `GatherND` would pick by `values`."""

    x: Node
    indices: Node
    values: Node

    def infer(self) -> Typed:
        return self.x.shape, self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return value(self.x).index_put(value(self.indices).unbind(-1), value(self.values))


class NonZero(Node):
    """The indices of the elements that are not zero, [count, rank]."""

    x: Node
    count: Size

    def infer(self) -> Typed:
        return (self.count, self.x.rank), torch.int64

    def compute(self, value: Values) -> Tensor:
        return value(self.x).nonzero()


class Matmul(Node):
    """A batched matrix product. Both sides have at least two axes."""

    a: Node
    b: Node

    def infer(self) -> Typed:
        return (*broadcast(self.a.shape[:-2], self.b.shape[:-2]), self.a.shape[-2], self.b.shape[-1]), self.a.dtype

    def compute(self, value: Values) -> Tensor:
        return value(self.a) @ value(self.b)


def kind_of(node: Node) -> str:
    """Return the name of the node's function or reduction, or an empty string for other operators."""
    return node.kind if isinstance(node, Unary | Binary | Reduce) else ""


def before_layouts(node: Node) -> Node:
    """Return the tensor whose elements this node only rearranges or repeats, or else the node itself."""
    while isinstance(node, Layout):
        node = node.x
    return node


def scalar_value(node: Node) -> float | None:
    """Return the value of a constant of one real element, or None for any other node."""
    if isinstance(node, Scalar) and isinstance(node.number, int | float):
        return node.number
    if isinstance(node, Constant) and all(size == 1 for size in node.shape) and not node.dtype.is_complex:
        return node.value.item()
    return None


def is_top_choice(node: Node) -> bool:
    """Return whether the node holds data-dependent top-k or argmax indices, as a router's choice of experts does."""
    return node.data_dependent and (isinstance(node, TopIndices) or kind_of(node).startswith("arg"))
