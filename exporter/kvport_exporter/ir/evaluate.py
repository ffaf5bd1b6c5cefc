"""Runs any part of a graph in torch. The passes use this to read a subgraph's parameters from its values."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from kvport_common.errors import Remedy
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir.graph import postorder, walk
from kvport_exporter.ir.node import Node, Values
from kvport_exporter.ir.ops import DynamicSlice, InputIds, Layout, NonZero, PositionIds
from kvport_exporter.ir.sizes import BATCH, KEPT, LENGTH, SPAN, TOTAL, Size, resolve, resolve_shape, unbacked_symbols

MAX_ELEMENTS = 1 << 29
"""The largest tensor that is computed on the way to a table."""
TOLERANCE = 1e-6
"""Measurements are in float64, but the constants inside them were rounded to float32."""

Hook = Callable[[Node, Values], Any]
"""Computes one node, and may watch or change what goes in and out. It is not shown the nodes of a body."""


def apply(node: Node, value: Values) -> Any:
    """Compute a node as it is. This is the default hook."""
    return node.compute(value)


class Evaluation:
    """Computes a graph node by node, and drops each value after its last use.

    `given` stands in for those nodes and all before them. It is the `Values` that operators compute from.
    """

    def __init__(
        self, output: Node, sizes: Mapping[Size, int], given: Mapping[Node, Tensor], wide: bool = False
    ) -> None:
        """`wide` computes in float64 what the graph computes in float32."""
        self.values: dict[Node, Any] = dict(given)
        reached = walk(output, lambda node: () if node in given else node.operands)
        self.order = [node for node in reached if node not in given]
        self._output = output
        self._sizes = {SPAN: sizes[LENGTH], **sizes} if LENGTH in sizes else dict(sizes)
        self._wide = wide
        self._uses = Counter(source for node in self.order for source in node.operands)
        self._bodies: dict[tuple[Node, ...], list[Node]] = {}

    def compute(self, node: Node, step: Hook = apply) -> None:
        """Compute one node, whose operands are computed."""
        _check_size(node, self._sizes)
        self._keep(node, step(node, self))
        for source in node.operands:
            self._uses[source] -= 1
            if not self._uses[source]:
                del self.values[source]

    def finish(self, step: Hook = apply) -> Tensor:
        """Compute every node in order, and return the output."""
        for node in self.order:
            self.compute(node, step)
        return self(self._output)

    def __call__(self, node: Node) -> Tensor:
        value = self.values[node]
        return value.to(self.dtype(value.dtype))

    def stored(self, node: Node) -> Any:
        return self.values[node]

    def size(self, size: Size) -> Any:
        return resolve(size, self._sizes)

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        return _WIDER.get(dtype, dtype) if self._wide else dtype

    def body(self, results: tuple[Node, ...], arguments: Mapping[Node, Tensor]) -> list[Tensor]:
        def inside(node: Node) -> bool:
            return node not in arguments and not node.unbound.isdisjoint(arguments)

        if results not in self._bodies:
            reached = postorder(results, lambda node: node.operands if inside(node) else ())
            self._bodies[results] = list(filter(inside, reached))
        self.values.update(arguments)
        for node in self._bodies[results]:
            self._keep(node, node.compute(self))
        return [self(node) for node in results]

    def _keep(self, node: Node, value: Any) -> None:
        self.values[node] = value
        if isinstance(node, NonZero | DynamicSlice) and unbacked_symbols(node.count):
            self._sizes[node.count] = value.shape[node.axis if isinstance(node, DynamicSlice) else 0]


_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def evaluate(output: Node, sizes: Mapping[Size, int], given: Mapping[Node, Tensor] | None = None) -> Tensor:
    """Return the value of a node at these sizes. `given` stands in for those nodes and all before them."""
    return Evaluation(output, sizes, given or {}).finish()


def measure(output: Node, sizes: Mapping[Size, int], given: Mapping[Node, Tensor]) -> Tensor:
    """Evaluate in float64, which keeps rounding out of what a pass learns about a subgraph."""
    return Evaluation(output, sizes, given, wide=True).finish().double()


def noise(*shape: int, seed: int = 0) -> Tensor:
    """Return reproducible normal noise in float64."""
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def agree(found: Tensor, expected: Tensor) -> bool:
    """Return whether two measurements have one shape, and are equal within TOLERANCE."""
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=TOLERANCE, atol=TOLERANCE)


def prefill_sizes(batch: int, length: int) -> dict[Size, int]:
    """Return the sizes of a forward pass over whole sequences, with an empty cache."""
    return {BATCH: batch, **dict.fromkeys((LENGTH, TOTAL, KEPT), length)}


def on_tokens(logits: Node, ids: Tensor, positions: Tensor | None = None) -> Evaluation:
    """Prepare the evaluation of a whole model on ids [batch, length], with an empty cache."""
    positions = torch.arange(ids.shape[1]).expand_as(ids) if positions is None else positions
    inputs: dict[type, Tensor] = {InputIds: ids, PositionIds: positions}
    given = {node: inputs[type(node)] for node in walk(logits) if type(node) in inputs}
    return Evaluation(logits, prefill_sizes(*ids.shape), given)


def _check_size(node: Node, sizes: Mapping[Size, int]) -> None:
    if node.data_dependent or isinstance(node, Layout) or all(isinstance(size, int) for size in node.shape):
        return
    shape = resolve_shape(node.shape, sizes)
    if math.prod(size for size in shape if isinstance(size, int)) > MAX_ELEMENTS:
        raise Unsupported(
            f"{node.origin} makes a table of shape {list(shape)}; a smaller --context avoids that", Remedy(context="N")
        )
