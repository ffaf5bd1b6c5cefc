"""Says which axes an operator works along, and what follows from their sizes alone."""

from kvport_exporter.ir import ops, stateful
from kvport_exporter.ir.layers import Conv, Experts, KeepLast, Linear, Norm, QuantizedLinear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import AlongAxis, Concat, GatherND, Matmul, Reshape, Scatter, ScatterND
from kvport_exporter.ir.sizes import BATCH, LENGTH, Shape, axes_with, has, product, resolve
from kvport_exporter.ir.stateful import RecurrentLayer, Scan

_ALONG_NO_AXIS = (ops.Elementwise, ops.Layout, ops.Dimension, ops.ControlDependency, stateful.Result)
_MADE_BY_PASSES = (
    *(stateful.AppendToCache, stateful.PrependWindow, stateful.CausalConv, stateful.RunningSum),
    *(stateful.LinearAttention, stateful.Attention, KeepLast, Experts),
)
"""A pass has already proven these right with a cache, so whatever they mix needs no further state."""


def sizes_worked_along(node: Node) -> Shape:
    """Return the sizes of the axes whose elements the node combines, moves or picks from.

    An operator that is not listed here is taken to work along every axis of its inputs.
    """
    if isinstance(node, _ALONG_NO_AXIS + _MADE_BY_PASSES):
        return ()
    match node:
        case Scatter():
            return node.x.shape[node.axis], node.indices.shape[node.axis]
        case AlongAxis():
            return (node.x.shape[node.axis],)
        case Concat():
            return tuple(part.shape[node.axis] for part in node.parts)
        case Linear() | QuantizedLinear() | Norm():
            return node.x.shape[-1:]
        case Matmul():
            return node.a.shape[-1:]
        case Conv():
            return node.x.shape[1:]
        case GatherND() | ScatterND():
            return node.x.shape[: node.indices.shape[-1]]
        case Scan():
            return node.sequences[0].shape[:1]
        case RecurrentLayer():
            return node.x.shape[:1]
    return tuple(size for source in node.inputs for size in source.shape)


def works_along_length(node: Node) -> bool:
    """Return whether the node works along an axis whose size follows the length."""
    return any(has(size, LENGTH) for size in sizes_worked_along(node))


def keeps_places(node: Reshape) -> bool:
    """Return whether each element goes to the same place at every length: [T, 8] → [8 T] does, [8, T] → [8 T] not."""

    def before_lengths(shape: Shape) -> Shape:
        return tuple(resolve(product(shape[:axis]), {BATCH: 1}) for axis in axes_with(shape, LENGTH))

    return before_lengths(node.shape) == before_lengths(node.x.shape)
