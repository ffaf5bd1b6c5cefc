"""Running any part of a graph in torch. Recognising things by value rests on this."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import ops
from kvport_exporter.ir.node import Node, map_leaves, walk
from kvport_exporter.ir.sizes import BATCH, KEPT, LENGTH, TOTAL, Size, resolve, resolve_shape

MAX_ELEMENTS = 1 << 29
"""The largest tensor that is computed on the way to a table."""

Step = Callable[[Node, tuple], Tensor]


def apply(node: Node, args: tuple) -> Tensor:
    return node.op(*args)


def in_float64(node: Node, args: tuple) -> Tensor:
    """A step that keeps float32 rounding out of a measurement."""
    if node.op is ops.cast and node.dtype == torch.float32:
        return args[0].double()
    if node.op in (ops.linear, ops.matmul, ops.norm):
        args = map_leaves(args, lambda leaf: leaf.double() if isinstance(leaf, Tensor) else leaf)
    result = node.op(*args)
    return result.double() if result.dtype == torch.float32 and node.inputs else result


class Evaluation:
    """Node by node. Each value is dropped after its last use. `given` stands in for those nodes and all before them."""

    def __init__(self, output: Node, sizes: Mapping[Size, int], given: Mapping[Node, Tensor]) -> None:
        self.values = dict(given)
        self.order = [
            node for node in walk(output, lambda node: () if node in given else node.inputs) if node not in given
        ]
        self._output = output
        self._sizes = dict(sizes)
        self._uses = Counter(source for node in self.order for source in node.inputs)

    def compute(self, node: Node, step: Step = apply) -> None:
        _check_size(node, self._sizes)
        self.values[node] = step(node, map_leaves(node.args, self._argument))
        if node.op is ops.nonzero and not isinstance(node.shape[0], int):
            self._sizes[node.shape[0]] = len(self.values[node])
        for source in node.inputs:
            self._uses[source] -= 1
            if not self._uses[source]:
                del self.values[source]

    def finish(self, step: Step = apply) -> Tensor:
        for node in self.order:
            self.compute(node, step)
        return self.values.pop(self._output)

    def _argument(self, leaf: Any) -> Any:
        return self.values[leaf] if isinstance(leaf, Node) else resolve(leaf, self._sizes)


def evaluate(
    output: Node, sizes: Mapping[Size, int], given: Mapping[Node, Tensor] | None = None, step: Step = apply
) -> Tensor:
    return Evaluation(output, sizes, given or {}).finish(step)


def on_tokens(logits: Node, ids: Tensor) -> Evaluation:
    """A whole model's pass over ids [rows, length], with no past."""
    inputs = {ops.ids: ids, ops.positions: torch.arange(ids.shape[1]).expand_as(ids)}
    sizes = {BATCH: len(ids), **dict.fromkeys((LENGTH, TOTAL, KEPT), ids.shape[1])}
    return Evaluation(logits, sizes, {node: inputs[node.op] for node in walk(logits) if node.op in inputs})


def _check_size(node: Node, sizes: Mapping[Size, int]) -> None:
    if node.dependent or not node.inputs or node.op is ops.expand or all(isinstance(size, int) for size in node.shape):
        return
    shape = resolve_shape(node.shape, sizes)
    if math.prod(size for size in shape if isinstance(size, int)) > MAX_ELEMENTS:
        raise Unsupported(f"{node.origin} makes a table of shape {list(shape)}; a smaller --context avoids that")
