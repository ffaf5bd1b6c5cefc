"""Walks and rewrites graphs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

from kvport_exporter.ir.node import Node, map_leaves

Item = TypeVar("Item", bound=Hashable)


def postorder(roots: Iterable[Item], children: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """Return all that the roots reach, children first. It does not recurse: graphs are deeper than Python's stack."""
    order: list[Item] = []
    seen: set[Item] = set()
    stack: list[tuple[Any, Any]] = [(None, iter(roots))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(children(child))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def walk(output: Node, children: Callable[[Node], Iterable[Node]] = lambda node: node.inputs) -> list[Node]:
    """Return every node that the output needs, inputs first. The nodes of scan bodies are among them."""
    return postorder([output], children)


def walk_outside_bodies(output: Node) -> list[Node]:
    """Return the nodes that the output needs, inputs first, without those of scan bodies."""
    return walk(output, lambda node: node.operands)


def subgraph(output: Node, inside: Callable[[Node], bool]) -> tuple[list[Node], list[Node]]:
    """Return the nodes reached backward from `output` while `inside` holds, and those at which the walk stopped."""
    reached = walk(output, lambda node: node.operands if inside(node) else ())
    return [node for node in reached if inside(node)], [node for node in reached if not inside(node)]


def users(output: Node) -> dict[Node, list[Node]]:
    """Return, for each node, the nodes that have it as an input."""
    found: dict[Node, list[Node]] = defaultdict(list)
    for node in walk(output):
        for source in dict.fromkeys(node.inputs):
            found[source].append(node)
    return found


def rewrite(output: Node, rule: Callable[[Node], Node | None]) -> Node:
    """Return the graph with each node replaced by what `rule` gives for it, or kept if that is None.

    The rule sees each node with its inputs already rewritten.
    """
    done: dict[Node, Node] = {}
    for node in walk(output):
        current = node.with_inputs(done.__getitem__)
        done[node] = rule(current) or current
    return done[output]


def substitute(output: Node, replacements: Mapping[Node, Node]) -> Node:
    """Return the graph with these nodes replaced.

    A replacement may be built on other replaced nodes, but not on the one that it replaces.
    """
    done: dict[Node, Node] = {}
    for node in walk(output, lambda node: (replacements[node],) if node in replacements else node.inputs):
        done[node] = done[replacements[node]] if node in replacements else node.with_inputs(done.__getitem__)
    return done[output]


def signature(nodes: list[Node], sources: list[Node]) -> Hashable:
    """Return a key that is equal for subgraphs that compute the same function of their sources, as layers do."""
    number = {node: index for index, node in enumerate([*sources, *nodes])}

    def name(leaf: Any) -> Any:
        return ("node", number[leaf]) if isinstance(leaf, Node) and leaf in number else leaf

    computed = tuple((type(node), map_leaves(node.field_values, name)) for node in nodes)
    return tuple(source.shape for source in sources), computed
