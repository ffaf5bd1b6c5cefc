"""Specializes a graph to some of its lengths, at which it has a simpler form that the passes can recognise.

Code that pads a text to whole chunks needs no padding at multiples of the chunk: there floor(T / 64) is T / 64.

A function that calls itself on ever fewer positions, as an associative scan does, has other nodes at each length. They
are kept for the one length of a run, and the rest of the graph keeps its symbols. That is enough to recognise the
function by its values, and replace it:

    %2: [B, T, 16] = Linear(x=%1, ...)
    %3: [B, 17, 16] = Reshape(x=%2)
    ...
    %90: [B, T, 16] = Reshape(x=%89)
"""

import numpy as np
import sympy
from sympy.codegen.cfunctions import log2

from kvport_exporter.capture.symbolic.guards import Lengths
from kvport_exporter.ir import build
from kvport_exporter.ir.graph import rewrite, walk
from kvport_exporter.ir.node import Node, leaves, map_leaves
from kvport_exporter.ir.ops import Concat
from kvport_exporter.ir.sizes import (
    LENGTH,
    Size,
    canonical,
    has,
    is_symbolic,
    resolve,
    resolve_shape,
    symbols,
    values_of,
)


def paddings(graph: Node) -> dict[Size, str]:
    """Return the sizes by which tensors are padded to whole chunks, each with its location in the code."""
    joins = [node for node in walk(graph) if isinstance(node, Concat) and node.data_dependent]
    ends = {join.parts[-1].shape[join.axis]: join.location for join in joins if not join.parts[-1].data_dependent}
    return {size: place for size, place in ends.items() if _is_rounded(size)}


def on_lengths(graph: Node, lengths: Lengths) -> Node:
    """Drop the rounding from each size that is whole at all of these lengths, so that chunks add up to the length."""
    own = np.flatnonzero(lengths).astype(float)
    sizes = {leaf for node in walk(graph) for leaf in leaves(node.field_values) if is_symbolic(leaf)}
    rounded = {atom for size in sizes for atom in size.atoms(sympy.floor, sympy.ceiling) if symbols(atom) == {LENGTH}}
    whole = {x: x.args[0] for x in rounded if np.abs(values_of(x - x.args[0], {LENGTH: own})).max() < 1e-9}

    def simpler(size: Size) -> Size:
        size = size.xreplace(whole)
        return canonical(size.replace(lambda x: x.is_Pow and x.base == 2 and x.exp.has(log2), _from_logarithm))

    def rule(node: Node) -> Node:
        return node.with_fields(map_leaves(node.field_values, lambda x: simpler(x) if is_symbolic(x) else x))

    return rewrite(graph, rule) if whole else graph


def _from_logarithm(power: Size) -> Size:
    """Simplify a power such as 2 ** (log2(T) + 1) to 2 T."""
    rest = power.exp - log2(LENGTH)
    return LENGTH * 2**rest if rest.is_Integer else power


def _is_rounded(size: Size) -> bool:
    return symbols(size) == {LENGTH} and size.has(sympy.floor, sympy.ceiling)


def at_fixed_length(output: Node, length: int) -> Node:
    """Return the graph with the nodes of its recursions fixed at this length."""
    here = {LENGTH: length}

    def general(size: Size) -> Size:
        """Return a formula that halving left, such as 2 · floor(T / 2) + 1, as the length that it stands for."""
        if not (has(size, LENGTH) and size.has(sympy.floor, sympy.ceiling)):
            return size
        each = sympy.sympify(resolve(size, here)) / length
        return canonical(each * LENGTH) if each.is_integer else size

    def entering(x: Node) -> Node:
        return build.reshape(done[x], resolve_shape(x.shape, here))

    def leaving(x: Node) -> Node:
        return build.reshape(done[x], tuple(map(general, x.shape)))

    done: dict[Node, Node] = {}
    for node in walk(output):
        if node.loop is not None:
            done[node] = node.with_inputs(entering).with_sizes(here)
        else:
            new = node.with_inputs(leaving)
            done[node] = new.with_fields(map_leaves(new.field_values, general)) if node.inputs else new
    return leaving(output)
