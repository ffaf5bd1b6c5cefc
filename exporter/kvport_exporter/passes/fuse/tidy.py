"""Around operators that carry state: fewer transposes and idle steps, and a bias or a scale inside its layer.

Recurrent code often keeps the length last, and those operators want the channels last.
"""

from kvport_exporter.ir import build
from kvport_exporter.ir.graph import rewrite, users
from kvport_exporter.ir.layers import Norm
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Binary, Constant, Elementwise, Narrow, Permute, Reshape, number_in
from kvport_exporter.ir.ranges import Ranges
from kvport_exporter.ir.simplify import SIMPLIFICATIONS, simplify
from kvport_exporter.ir.sizes import LENGTH, squeezed
from kvport_exporter.ir.stateful import CausalConv
from kvport_exporter.passes.fuse.scans import into_body, long_axis_last, out_of_body


def tidy(logits: Node) -> Node:
    logits = rewrite(simplify(logits, (*SIMPLIFICATIONS, into_body)), long_axis_last)
    logits = simplify(
        logits, (*SIMPLIFICATIONS, out_of_body, _without_unit_axes, _permute_later, _norm_first, _idle_clamp)
    )
    used_by = users(logits)
    alone = {node.weight for node in used_by if isinstance(node, CausalConv | Norm) and len(used_by[node]) == 1}

    def fits(layer: CausalConv | Norm, vector: Constant, result: Node) -> bool:
        is_vector = squeezed(vector.shape) == vector.shape[-1:] == layer.shape[-1:]
        return layer.weight in alone and is_vector and result.shape == layer.shape

    def absorb(node: Node) -> Node | None:
        match node:
            case Binary(kind="add", a=CausalConv(bias=None) as conv, b=Constant() as bias) if fits(conv, bias, node):
                return conv.replace(bias=Constant(bias.value.flatten()))
            case (
                Binary(kind="mul", a=Norm(bias=None) as norm, b=Constant() as scale)
                | Binary(kind="mul", a=Constant() as scale, b=Norm(bias=None) as norm)
            ) if fits(norm, scale, node):
                return norm.replace(weight=Constant(norm.weight.value * scale.value.flatten()))
        return None

    return simplify(logits, (absorb,))


def _without_unit_axes(node: Node) -> Node | None:
    """A permutation behind a reshape that only adds or drops axes of size 1 is one of the tensor before it."""
    if not (isinstance(node, Permute) and isinstance(node.x, Reshape)):
        return None
    x = node.x.x
    if squeezed(x.shape) != squeezed(node.x.shape):
        return None
    own = [axis for axis, size in enumerate(x.shape) if size != 1]
    sources = dict(zip((axis for axis, size in enumerate(node.x.shape) if size != 1), own, strict=True))
    moved = iter(sources[axis] for axis in node.order if axis in sources)
    return build.reshape(build.permute(x, [next(moved) if axis in own else axis for axis in range(x.rank)]), node.shape)


def _norm_first(node: Node) -> Node | None:
    """A norm over groups of channels, of which there is one."""
    if isinstance(node, Norm) and isinstance(node.x, Reshape) and node.x.x.shape == squeezed(node.shape):
        return build.reshape(node.replace(x=node.x.x), node.shape) if node.shape[-1] != 1 else None
    return None


def _idle_clamp(node: Node) -> Node | None:
    if not (isinstance(node, Binary) and node.a.shape == node.shape and (limit := number_in(node.b)) is not None):
        return None
    if node.kind not in ("maximum", "minimum"):
        return None
    bounds = Ranges()(node.a)
    is_idle = limit <= bounds.low if node.kind == "maximum" else limit >= bounds.high
    return node.a if is_idle else None


def _permute_later(node: Node) -> Node | None:
    """So that it may meet its inverse."""
    if isinstance(node, Narrow) and isinstance(node.x, Permute):
        return Permute(node.replace(x=node.x.x, axis=node.x.order[node.axis]), node.x.order)
    if isinstance(node, Norm) and isinstance(node.x, Permute) and node.x.order[-1] == node.rank - 1:
        return Permute(node.replace(x=node.x.x), node.x.order)
    varying = [x for x in node.inputs if not isinstance(x, Constant)]
    if not isinstance(node, Elementwise) or not node.dependent:
        return None
    if not all(isinstance(x, Permute) and x.rank == node.rank for x in varying):
        return None
    permuted = [x for x in varying if isinstance(x, Permute)]
    order = next((x for x in permuted if x.x.shape[1:2] == (LENGTH,)), permuted[0]).order
    inverse = sorted(range(node.rank), key=order.__getitem__)
    return Permute(
        node.with_inputs(lambda x: build.permute(build.with_rank(x, node.rank), inverse) if x.rank else x), order
    )
