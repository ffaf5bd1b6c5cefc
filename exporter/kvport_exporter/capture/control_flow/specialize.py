"""Code that pads a text to whole chunks, and its simpler graph at the lengths that need no padding."""

import numpy as np
import sympy
from sympy.codegen.cfunctions import log2

from kvport_exporter.capture.symbolic.guards import Lengths
from kvport_exporter.ir.graph import rewrite, walk
from kvport_exporter.ir.node import Node, leaves, map_leaves
from kvport_exporter.ir.ops import Concat
from kvport_exporter.ir.sizes import LENGTH, Size, canonical, is_symbolic, symbols, values_of


def paddings(graph: Node) -> dict[Size, str]:
    """The sizes by which tensors are rounded up, each with its place in the code."""
    joins = [node for node in walk(graph) if isinstance(node, Concat) and node.data_dependent]
    ends = {join.parts[-1].shape[join.axis]: join.location for join in joins if not join.parts[-1].data_dependent}
    return {size: place for size, place in ends.items() if _is_rounded(size)}


def on_lengths(graph: Node, lengths: Lengths) -> Node:
    """Where all lengths are whole chunks, floor(T / 64) is T / 64, so that 64 chunks are the length again."""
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
    """2 ** (log2(T) + 1) is 2 T."""
    rest = power.exp - log2(LENGTH)
    return LENGTH * 2**rest if rest.is_Integer else power


def _is_rounded(size: Size) -> bool:
    return symbols(size) == {LENGTH} and size.has(sympy.floor, sympy.ceiling)
