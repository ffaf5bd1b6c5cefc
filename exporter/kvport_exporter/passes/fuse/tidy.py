"""Around operators that carry state: fewer transposes, and a convolution's bias inside it.

Recurrent code often keeps the length last, and those operators want the channels last.
"""

from kvport_exporter.ir import build
from kvport_exporter.ir.graph import rewrite, users
from kvport_exporter.ir.layers import Norm
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Binary, Constant, Elementwise, Narrow, Permute, Reshape
from kvport_exporter.ir.simplify import SIMPLIFICATIONS, simplify
from kvport_exporter.ir.sizes import LENGTH, Shape
from kvport_exporter.ir.stateful import CausalConv
from kvport_exporter.passes.fuse.scans import into_body, long_axis_last, out_of_body


def tidy(logits: Node) -> Node:
    logits = rewrite(simplify(logits, (*SIMPLIFICATIONS, into_body)), long_axis_last)
    logits = simplify(logits, (*SIMPLIFICATIONS, out_of_body, _without_unit_axes, _permute_later))
    used_by = users(logits)
    alone = {node.weight for node in used_by if isinstance(node, CausalConv) and len(used_by[node]) == 1}

    def absorb(node: Node) -> Node | None:
        match node:
            case Binary(kind="add", a=CausalConv(bias=None) as conv, b=Constant() as bias):
                fits = (
                    conv.weight in alone and bias.shape[-1:] == conv.shape[-1:] and bias.value.numel() == conv.shape[2]
                )
                return conv.replace(bias=Constant(bias.value.flatten())) if fits else None
        return None

    return simplify(logits, (absorb,))


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _without_unit_axes(node: Node) -> Node | None:
    """A permutation behind a reshape that only adds or drops axes of size 1 is one of the tensor before it."""
    if not (isinstance(node, Permute) and isinstance(node.x, Reshape)):
        return None
    x = node.x.x
    if _squeezed(x.shape) != _squeezed(node.x.shape):
        return None
    own = [axis for axis, size in enumerate(x.shape) if size != 1]
    sources = dict(zip((axis for axis, size in enumerate(node.x.shape) if size != 1), own, strict=True))
    moved = iter(sources[axis] for axis in node.order if axis in sources)
    return build.reshape(build.permute(x, [next(moved) if axis in own else axis for axis in range(x.rank)]), node.shape)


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
