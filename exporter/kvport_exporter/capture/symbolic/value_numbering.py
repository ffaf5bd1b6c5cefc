"""Tells whether two nodes, of the same run or of different runs, are the same computation."""

from collections.abc import Hashable
from typing import Any

import torch

from kvport_exporter.capture.symbolic.torch_internals import outside_tracing
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.node import Node, map_leaves
from kvport_exporter.ir.ops import Constant
from kvport_exporter.ir.simplify import CommonSubexpressions
from kvport_exporter.ir.sizes import resolve, unbacked_symbol, unbacked_symbols


class ValueNumbering:
    """Gives equal computations one number, across graphs. The names of data-dependent sizes are not told apart."""

    def __init__(self) -> None:
        self.surveys: dict[Hashable, Any] = {}
        """What was found out about tables, by their numbers."""
        self._numbers: dict[Node, int] = {}
        self._known: dict[Hashable, int] = {}
        self._constants = CommonSubexpressions()

    def __call__(self, output: Node) -> int:
        if output in self._numbers:
            return self._numbers[output]
        with outside_tracing():
            for node in walk(output, lambda node: () if node in self._numbers else node.inputs):
                if node not in self._numbers:
                    self._numbers[node] = self._known.setdefault(self._key(node), len(self._known))
        return self._numbers[output]

    def _key(self, node: Node) -> Any:
        if isinstance(node, Constant):
            return self._constants.canonical(node) if isinstance(node.value, torch.Tensor) else node.shape
        return type(node), map_leaves(node.field_values, self._leaf)

    def _leaf(self, leaf: Any) -> Hashable:
        if isinstance(leaf, Node):
            return "node", self._numbers[leaf]
        return resolve(leaf, dict.fromkeys(unbacked_symbols(leaf), unbacked_symbol(0)))
