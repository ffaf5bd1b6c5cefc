"""Running any part of a graph in torch. Recognising things by value rests on this."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from kvport_exporter.errors import Unsupported
from kvport_exporter.graph import ops
from kvport_exporter.graph.node import Node, map_leaves, walk
from kvport_exporter.graph.sizes import Size, resolve, resolve_shape

MAX_ELEMENTS = 1 << 29
"""The largest tensor that is computed on the way to a table."""

Step = Callable[[Node, tuple], Tensor]


def apply(node: Node, args: tuple) -> Tensor:
    return node.op(*args)


def in_float64(node: Node, args: tuple) -> Tensor:
    """A step that keeps float32 rounding out of a measurement."""
    if node.op is ops.cast and node.dtype == torch.float32:
        return args[0].double()
    result = node.op(*args)
    return result.double() if result.dtype == torch.float32 and node.inputs else result


def evaluate(
    output: Node, sizes: Mapping[Size, int], given: Mapping[Node, Tensor] | None = None, step: Step = apply
) -> Tensor:
    """Each value is dropped after its last use. `given` stands in for those nodes and all before them."""
    values = dict(given or {})
    sizes = dict(sizes)
    order = [node for node in walk(output, lambda node: () if node in values else node.inputs) if node not in values]
    uses = Counter(source for node in order for source in node.inputs)

    def argument(leaf: Any) -> Any:
        return values[leaf] if isinstance(leaf, Node) else resolve(leaf, sizes)

    for node in order:
        _check_size(node, sizes)
        values[node] = step(node, map_leaves(node.args, argument))
        if node.op is ops.nonzero and not isinstance(node.shape[0], int):
            sizes[node.shape[0]] = len(values[node])
        for source in node.inputs:
            uses[source] -= 1
            if not uses[source]:
                del values[source]
    return values[output]


def _check_size(node: Node, sizes: Mapping[Size, int]) -> None:
    if node.dependent or not node.inputs or node.op is ops.expand or all(isinstance(size, int) for size in node.shape):
        return
    shape = resolve_shape(node.shape, sizes)
    if math.prod(size for size in shape if isinstance(size, int)) > MAX_ELEMENTS:
        raise Unsupported(f"{node.origin} makes a table of shape {list(shape)}; a smaller --context avoids that")
