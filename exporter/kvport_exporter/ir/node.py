"""Nodes, and the ways to walk and rewrite a graph. A graph is its output node; nodes never change."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch

from kvport_exporter.ir import ops
from kvport_exporter.ir.sizes import Shape, Size, resolve, resolve_shape

Op = Callable[..., Any]


class Node:
    __slots__ = ("args", "dependent", "dtype", "inputs", "op", "origin", "shape")

    def __init__(self, op: Op, args: tuple, shape: Shape, dtype: torch.dtype, origin: str = "") -> None:
        self.op = op
        self.args = args
        self.shape = shape
        self.dtype = dtype
        self.origin = origin
        """The torch operator and the line of the model's code."""
        self.inputs: tuple[Node, ...] = tuple(leaf for leaf in leaves(args) if isinstance(leaf, Node))
        self.dependent: bool = op is ops.ids or any(node.dependent for node in self.inputs)
        """Whether the value depends on the token ids."""

    def __repr__(self) -> str:
        return f"<{self.op.__name__} {list(self.shape)} {self.origin}>"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.op is ops.constant

    @property
    def value(self) -> Any:
        """A constant's tensor or packed matrix."""
        return self.args[0]

    def with_inputs(self, change: Callable[["Node"], "Node"]) -> "Node":
        if all(change(node) is node for node in self.inputs):
            return self
        return self.but(args=map_leaves(self.args, lambda leaf: change(leaf) if isinstance(leaf, Node) else leaf))

    def with_sizes(self, values: Mapping[Size, Size]) -> "Node":
        args = map_leaves(self.args, lambda leaf: resolve(leaf, values))
        return self.but(args=args, shape=resolve_shape(self.shape, values))

    def but(self, args: tuple | None = None, shape: Shape | None = None, dtype: torch.dtype | None = None) -> "Node":
        shape = self.shape if shape is None else shape
        args = self.args if args is None else args
        if self.op in (ops.reshape, ops.expand):
            args = (args[0], shape)
        return Node(self.op, args, shape, dtype or self.dtype, self.origin)


def leaves(args: Iterable[Any]) -> Iterator[Any]:
    for arg in args:
        if isinstance(arg, tuple | list):
            yield from leaves(arg)
        else:
            yield arg


def map_leaves(args: Iterable[Any], change: Callable[[Any], Any]) -> tuple:
    return tuple(map_leaves(arg, change) if isinstance(arg, tuple | list) else change(arg) for arg in args)


def walk(output: Node, children: Callable[[Node], Iterable[Node]] = lambda node: node.inputs) -> list[Node]:
    """Every node that the output needs, inputs first. Graphs are deeper than Python's stack."""
    order, seen = [], {output}
    stack = [(output, iter(children(output)))]
    while stack:
        node, pending = stack[-1]
        child = next((child for child in pending if child not in seen), None)
        if child is None:
            order.append(node)
            stack.pop()
        else:
            seen.add(child)
            stack.append((child, iter(children(child))))
    return order


def region(output: Node, inside: Callable[[Node], bool]) -> tuple[list[Node], list[Node]]:
    """The nodes reached backward from `output` while `inside` holds, and those at which the walk stopped."""
    reached = walk(output, lambda node: node.inputs if inside(node) else ())
    return [node for node in reached if inside(node)], [node for node in reached if not inside(node)]


def users(output: Node) -> dict[Node, list[Node]]:
    found: dict[Node, list[Node]] = defaultdict(list)
    for node in walk(output):
        for source in dict.fromkeys(node.inputs):
            found[source].append(node)
    return found


def rewrite(output: Node, rule: Callable[[Node], Node | None]) -> Node:
    """Offer each node to `rule`, its inputs already rewritten. None keeps it."""
    done: dict[Node, Node] = {}
    for node in walk(output):
        current = node.with_inputs(done.__getitem__)
        done[node] = rule(current) or current
    return done[output]


def substitute(output: Node, replacements: Mapping[Node, Node]) -> Node:
    """A replacement may be built on other replaced nodes, but not on the one that it replaces."""
    done: dict[Node, Node] = {}
    for node in walk(output, lambda node: (replacements[node],) if node in replacements else node.inputs):
        done[node] = done[replacements[node]] if node in replacements else node.with_inputs(done.__getitem__)
    return done[output]


def signature(nodes: list[Node], sources: list[Node]) -> Hashable:
    """Equal for regions that compute the same function of their sources, as the layers of a model do."""
    number = {node: index for index, node in enumerate([*sources, *nodes])}

    def name(leaf: Any) -> Any:
        return ("node", number[leaf]) if isinstance(leaf, Node) and leaf in number else leaf

    steps = tuple((node.op, map_leaves(node.args, name), node.shape) for node in nodes)
    return tuple(source.shape for source in sources), steps
