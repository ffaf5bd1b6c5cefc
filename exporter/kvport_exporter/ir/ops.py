"""The general operators that a model is recorded as. `layers.py` and `stateful.py` have the larger ones."""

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
    """The input of a cached graph: each new token's place in its sequence, [batch, length]."""

    sizes: Shape

    def infer(self) -> Typed:
        return self.sizes, torch.int64


class Constant(Node):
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
    count: Size

    def infer(self) -> Typed:
        return (self.count,), torch.int64

    def compute(self, value: Values) -> Tensor:
        return torch.arange(value.size(self.count))


class Dimension(Node):
    """The size of an axis that holds a count."""

    x: Node
    axis: int

    def infer(self) -> Typed:
        return (), torch.int64

    def compute(self, value: Values) -> Tensor:
        return torch.tensor(value.stored(self.x).shape[self.axis])


class ControlDependency(Node):
    """`x` unchanged. It makes a tensor that is sized by a count wait for the node that finds the count."""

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
    """The inputs broadcast, and already have one type (but for the condition of `Where`)."""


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
    condition: Node
    chosen: Node
    other: Node

    def infer(self) -> Typed:
        return broadcast(self.condition.shape, self.chosen.shape, self.other.shape), self.chosen.dtype

    def compute(self, value: Values) -> Tensor:
        return torch.where(value(self.condition), value(self.chosen), value(self.other))


class Cast(Elementwise):
    x: Node
    to: torch.dtype

    def infer(self) -> Typed:
        return self.x.shape, self.to

    def compute(self, value: Values) -> Tensor:
        return value(self.x).to(value.dtype(self.to))


class Layout(Node):
    """The same elements, arranged or repeated."""

    x: Node


class Reshape(Layout):
    to: Shape

    def infer(self) -> Typed:
        return self.to, self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return value.stored(self.x).reshape([value.size(size) for size in self.to])


class Expand(Layout):
    to: Shape

    def infer(self) -> Typed:
        return self.to, self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return value(self.x).expand([value.size(size) for size in self.to])


class Permute(Layout):
    order: tuple[int, ...]

    def infer(self) -> Typed:
        return tuple(self.x.shape[axis] for axis in self.order), self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return value.stored(self.x).permute(self.order)


class AlongAxis(Node):
    """Works along one axis of `x`, and alike at every place on the others."""

    x: Node
    axis: int

    def infer(self) -> Typed:
        return self.x.shape, self.x.dtype

    def index(self, along: Any) -> tuple:
        return (slice(None),) * self.axis + (along,)


class Narrow(AlongAxis):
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
    """A slice, as in Python, between bounds that depend on the ids."""

    start: Node
    stop: Node
    count: Size

    def infer(self) -> Typed:
        return resized(self.x.shape, self.axis, self.count), self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return value(self.x)[self.index(slice(int(value(self.start)), int(value(self.stop))))]


class Take(AlongAxis):
    """The axis gives way to those of `indices`, as in an embedding."""

    indices: Node

    def infer(self) -> Typed:
        return resized(self.x.shape, self.axis, *self.indices.shape), self.x.dtype

    def compute(self, value: Values) -> Tensor:
        x, indices = value.stored(self.x), value(self.indices)
        return x[self.index(indices.reshape(-1))].reshape(resized(x.shape, self.axis, *indices.shape))


class Gather(AlongAxis):
    indices: Node

    def infer(self) -> Typed:
        return self.indices.shape, self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return value(self.x).gather(self.axis, value(self.indices))


class Scatter(AlongAxis):
    indices: Node
    values: Node
    accumulate: bool

    def compute(self, value: Values) -> Tensor:
        scatter = torch.scatter_add if self.accumulate else torch.scatter
        return scatter(value(self.x), self.axis, value(self.indices), value(self.values))


class Reduce(AlongAxis):
    """Keeps the axis."""

    kind: Literal["sum", "mean", "prod", "amax", "amin", "argmax", "argmin"]

    def infer(self) -> Typed:
        return resized(self.x.shape, self.axis, 1), torch.int64 if self.kind.startswith("arg") else self.x.dtype

    def compute(self, value: Values) -> Tensor:
        x = value(self.x)
        if not x.shape[self.axis] and self.kind in ("amax", "amin"):  # Of no tokens, as behind a router.
            return x.new_full(resized(x.shape, self.axis, 1), self.kind == "amin")
        return getattr(torch, self.kind)(x, self.axis, keepdim=True)


class Softmax(AlongAxis):
    def compute(self, value: Values) -> Tensor:
        return value(self.x).softmax(self.axis)


class Cumsum(AlongAxis):
    def compute(self, value: Values) -> Tensor:
        return value(self.x).cumsum(self.axis, dtype=value.dtype(self.dtype))


class TopIndices(AlongAxis):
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
    parts: tuple[Node, ...]
    axis: int

    def infer(self) -> Typed:
        total = sum(part.shape[self.axis] for part in self.parts)
        return resized(self.parts[0].shape, self.axis, total), self.parts[0].dtype

    def compute(self, value: Values) -> Tensor:
        return torch.cat([value(part) for part in self.parts], self.axis)


class GatherND(Node):
    """The last axis of `indices` addresses the leading axes of `x`."""

    x: Node
    indices: Node

    def infer(self) -> Typed:
        return self.indices.shape[:-1] + self.x.shape[self.indices.shape[-1] :], self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return value.stored(self.x)[value(self.indices).unbind(-1)]


class ScatterND(Node):
    """The opposite of `GatherND`."""

    x: Node
    indices: Node
    values: Node

    def infer(self) -> Typed:
        return self.x.shape, self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return value(self.x).index_put(value(self.indices).unbind(-1), value(self.values))


class NonZero(Node):
    x: Node
    count: Size

    def infer(self) -> Typed:
        return (self.count, self.x.rank), torch.int64

    def compute(self, value: Values) -> Tensor:
        return value(self.x).nonzero()


class Matmul(Node):
    """Both have at least two axes."""

    a: Node
    b: Node

    def infer(self) -> Typed:
        return (*broadcast(self.a.shape[:-2], self.b.shape[:-2]), self.a.shape[-2], self.b.shape[-1]), self.a.dtype

    def compute(self, value: Values) -> Tensor:
        return value(self.a) @ value(self.b)


def kind_of(node: Node) -> str:
    """Which function or reduction the node is, or nothing for other operators."""
    return node.kind if isinstance(node, Unary | Binary | Reduce) else ""


def scalar_value(node: Node) -> float | None:
    """The value of a constant of one real element."""
    if isinstance(node, Scalar) and isinstance(node.number, int | float):
        return node.number
    if isinstance(node, Constant) and all(size == 1 for size in node.shape) and not node.dtype.is_complex:
        return node.value.item()
    return None


def is_top_choice(node: Node) -> bool:
    """Whether the node holds the indices of the best of several things, as a router's choice does."""
    return node.data_dependent and (isinstance(node, TopIndices) or kind_of(node).startswith("arg"))
