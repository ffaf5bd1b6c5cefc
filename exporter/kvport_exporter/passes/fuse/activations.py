"""Activations that were spelt out in elementwise steps."""

import torch

from kvport_exporter.ir.evaluate import agree, measure
from kvport_exporter.ir.graph import substitute, walk
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import ACTIVATIONS, Elementwise, Unary, kind_of, number_in
from kvport_exporter.ir.thresholds import is_threshold

_CURVED = ("erf", "tanh", "sigmoid", "exp")


def fuse_activations(logits: Node) -> Node:
    """A step with a threshold ends the search, since it may act where no sample falls."""
    argument: dict[Node, Node] = {}  # For a smooth function of one tensor's elements, that tensor.
    curved: set[Node] = set()
    found: dict[Node, Node] = {}
    for node in walk(logits):
        if not isinstance(node, Elementwise) or not node.dependent or node.dtype != torch.float32 or is_threshold(node):
            continue
        varying = [source for source in node.inputs if number_in(source) is None]
        roots = {argument.get(source, source) for source in varying}
        if len(roots) > 1:
            continue
        argument[node] = roots.pop()
        if kind_of(node) in _CURVED or curved.intersection(varying):
            curved.add(node)
            if activation := _recognise(node, argument[node]):
                found[node] = activation
    return substitute(logits, found)


def _recognise(node: Node, x: Node) -> Node | None:
    if x.dtype != torch.float32 or x.shape != node.shape:
        return None
    values = torch.linspace(-24, 24, 961, dtype=torch.float64).sinh() / 8  # Dense near zero, and out to ±10⁹.
    results = measure(node, {}, {x: values}).flatten()
    known = torch.where(results.isfinite(), results, values.relu())  # Where exp overflows, the original is broken.
    return next((Unary(kind, x) for kind, function in ACTIVATIONS.items() if agree(known, function(values))), None)
