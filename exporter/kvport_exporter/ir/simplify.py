"""Brings a graph to a normal form: constants folded, common subexpressions shared, and no-ops removed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from kvport_exporter.ir import build
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import rewrite
from kvport_exporter.ir.layers import Linear, QuantizedLinear
from kvport_exporter.ir.node import Node, leaves, made_at
from kvport_exporter.ir.ops import (
    Binary,
    Cast,
    Concat,
    Constant,
    Expand,
    InputIds,
    Matmul,
    Narrow,
    Permute,
    PositionIds,
    Reshape,
    Take,
)
from kvport_exporter.ir.packed import from_groups
from kvport_exporter.ir.sizes import LENGTH, canonical, has, is_symbolic, product
from kvport_exporter.ir.stateful import Argument, MultiOutput

Simplification = Callable[[Node], Node | None]


def simplify(output: Node, simplifications: Sequence[Simplification] | None = None) -> Node:
    """Apply the rules, by default SIMPLIFICATIONS, until none changes a node, and share equal nodes."""
    shared = CommonSubexpressions()
    chosen = SIMPLIFICATIONS if simplifications is None else simplifications

    def rule(node: Node) -> Node:
        if node in shared.settled:
            return node
        with made_at(node.origin):
            simpler = next(filter(None, (simplification(node) for simplification in chosen)), None)
        return shared.canonical(node) if simpler is None else settle(simpler)

    def settle(node: Node) -> Node:
        return node if node in shared.settled else rule(node.with_inputs(settle))

    return rewrite(output, rule)


class CommonSubexpressions:
    """Keeps one node for each distinct computation, and for each distinct constant, as tied weights need."""

    def __init__(self) -> None:
        self.settled: set[Node] = set()
        self._computed: dict[tuple, Node] = {}
        self._constants: dict[Hashable, list[Constant]] = defaultdict(list)

    def canonical(self, node: Node) -> Node:
        """Return the first node that was equal to this one. Its inputs must be canonical already."""
        found: Node
        if isinstance(node, Constant) and isinstance(node.value, Tensor):
            alike = self._constants[_fingerprint(node.value)]
            found = next((other for other in alike if same_tensor(other.value, node.value)), node)
            if found is node:
                alike.append(node)
        else:
            found = self._computed.setdefault((type(node), node.field_values), node)
        self.settled.add(found)
        return found


def same_tensor(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors have the same shape, type and values."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return (a.data_ptr(), a.stride()) == (b.data_ptr(), b.stride()) or torch.equal(a, b)


def _fingerprint(value: Tensor) -> Hashable:
    corner = value[tuple(slice(-3 if value.ndim < 4 else -1, None) for _ in value.shape)]
    return value.shape, value.dtype, str(corner.tolist())


def fold(node: Node) -> Node | None:
    """Compute a node whose inputs are constants, and whose sizes are concrete."""
    if isinstance(node, Constant | InputIds | PositionIds | Argument | MultiOutput) or node.data_dependent:
        return None
    sources = node.inputs[0].operands if node.inputs and isinstance(node.inputs[0], MultiOutput) else node.inputs
    if all(isinstance(source, Constant) for source in sources) and not any(map(is_symbolic, leaves(node.field_values))):
        return Constant(evaluate(node, {}).resolve_conj().resolve_neg())
    return None


def drop_noop_layout(node: Node) -> Node | None:
    """Drop a reshape, expand, slice or cast that changes nothing, and the empty parts of a concatenation."""
    if isinstance(node, Reshape | Expand | Narrow | Cast):
        return node.x if (node.x.shape, node.x.dtype) == (node.shape, node.dtype) else None
    if isinstance(node, Concat):
        parts = [part for part in node.parts if part.shape[node.axis]] or node.parts[:1]
        if len(parts) < max(len(node.parts), 2):
            return parts[0] if len(parts) == 1 else node.replace(parts=tuple(parts))
    return None


def _drop_noop_arithmetic(node: Node) -> Node | None:
    """x * 1, x / 1, x + 0, x - 0 -> x."""
    if isinstance(node, Binary) and node.kind in ("mul", "div", "add", "sub") and isinstance(node.b, Constant):
        neutral = 1 if node.kind in ("mul", "div") else 0
        return node.a if node.a.shape == node.shape and bool((node.b.value == neutral).all()) else None
    return None


def merge_layout(node: Node) -> Node | None:
    """Merge two reshapes or two permutations, and spell a permutation that moves only axes of size 1 as a reshape."""
    if isinstance(node, Reshape) and isinstance(node.x, Reshape):
        return build.reshape(node.x.x, node.shape)
    if not isinstance(node, Permute):
        return None
    if isinstance(node.x, Permute):
        return build.permute(node.x.x, [node.x.order[axis] for axis in node.order])
    moved = [axis for axis in node.order if node.x.shape[axis] != 1]
    return build.reshape(node.x, node.shape) if moved == sorted(moved) else None


def read_back(node: Node) -> Node | None:
    """Replace a slice of a concatenation by the parts that it reads, as when a loop reads its buffer again."""
    if not (isinstance(node, Narrow) and isinstance(node.x, Concat)) or (node.x.axis, node.step) != (node.axis, 1):
        return None
    offsets = [0]
    for part in node.x.parts:
        offsets.append(canonical(offsets[-1] + part.shape[node.axis]))
    if node.start in offsets and node.stop in offsets and node.start != node.stop:
        return build.concat(node.x.parts[offsets.index(node.start) : offsets.index(node.stop)], node.axis)
    before = offsets[-2]
    if isinstance(before, int) and isinstance(node.start, int) and node.start >= before:  # What is not written yet.
        return build.narrow(node.x.parts[-1], node.axis, node.start - before, node.stop - before)
    return None


def merge_slices(node: Node) -> Node | None:
    """Merge a slice of a slice along the same axis."""
    if (
        isinstance(node, Narrow)
        and isinstance(x := node.x, Narrow)
        and (x.axis, x.step, node.step) == (node.axis, 1, 1)
    ):
        return build.narrow(x.x, node.axis, x.start + node.start, x.start + node.stop)
    return None


def _as_linear(node: Node) -> Node | None:
    """Replace a product with a constant matrix, on either side, by a `Linear`."""
    if not isinstance(node, Matmul) or node.dtype != torch.float32:
        return None

    def matrix(x: Node) -> Tensor | None:
        is_matrix = isinstance(x, Constant) and all(size == 1 for size in x.shape[:-2])
        return x.value.reshape(x.shape[-2:]) if is_matrix else None  # type: ignore[attr-defined]

    if (weight := matrix(node.b)) is not None:
        return build.reshape(Linear(node.a, Constant(weight.T)), node.shape)
    if (weight := matrix(node.a)) is not None and node.b.data_dependent and is_symbolic(node.b.shape[-1]):
        last = node.b.rank - 1
        layer = Linear(build.move(node.b, last, last - 1), Constant(weight))
        return build.reshape(build.move(layer, last, last - 1), node.shape)
    return None


def _unpack(node: Node) -> Node | None:
    """Replace a `QuantizedLinear` by a `Linear` with a packed weight."""
    if not isinstance(node, QuantizedLinear):
        return None
    codes, scales, zeros, groups = (evaluate(x, {}) for x in (node.codes, node.scales, node.zeros, node.groups))
    packed, columns = from_groups(codes, scales, zeros, groups, node.bits)
    return Linear(node.x if columns is None else Take(node.x, node.x.rank - 1, Constant(columns)), Constant(packed))


def _around_linear(node: Node) -> Node | None:
    """Move reshapes of the leading axes after a linear layer, and a bias into it."""
    if isinstance(node, Linear) and isinstance(node.x, Reshape) and node.x.x.shape[-1:] == node.x.shape[-1:]:
        is_renamed = has(product(node.x.shape), LENGTH) != has(product(node.x.x.shape), LENGTH)  # At a region's edge.
        return None if is_renamed else build.reshape(node.replace(x=node.x.x), node.shape)
    if isinstance(node, Binary) and node.kind == "add":
        bias, y = (node.a, node.b) if isinstance(node.a, Constant) else (node.b, node.a)
        layer = y.x if isinstance(y, Reshape) else y
        if not (isinstance(bias, Constant) and isinstance(layer, Linear) and layer.bias is None):
            return None
        fits = y.shape == node.shape and bias.shape[-1:] == y.shape[-1:] == layer.shape[-1:]
        if fits and bias.value.numel() == y.shape[-1]:
            return build.reshape(layer.replace(bias=Constant(bias.value.flatten())), node.shape)
    return None


SIMPLIFICATIONS: tuple[Simplification, ...] = (
    _unpack,
    fold,
    drop_noop_layout,
    _drop_noop_arithmetic,
    merge_layout,
    read_back,
    _as_linear,
    _around_linear,
)
