"""A function that calls itself on ever fewer positions, as an associative scan does.

It takes other steps at each length, so no graph holds them all. Its steps are kept for the one length of a run, and the
rest of the graph keeps its symbols. That is enough to recognise the function by value, and replace it:

    %2: [B, T, 16] = Linear(x=%1, ...)
    %3: [B, 17, 16] = Reshape(x=%2)
    ...
    %90: [B, T, 16] = Reshape(x=%89)
"""

import sympy

from kvport_exporter.ir import build
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.node import Node, map_leaves
from kvport_exporter.ir.sizes import LENGTH, Size, canonical, has, resolve, resolve_shape


def at_fixed_length(output: Node, length: int) -> Node:
    here = {LENGTH: length}

    def general(size: Size) -> Size:
        """Halving leaves formulas such as 2 · floor(T / 2) + 1, which stand for the length."""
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
