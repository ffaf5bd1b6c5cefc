"""Activations that were spelt out in elementwise steps."""

import torch

from kvport_exporter.ir.analysis.ranges import Ranges
from kvport_exporter.ir.evaluate import agree, measure
from kvport_exporter.ir.graph import substitute, walk
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import ACTIVATIONS, Unary, kind_of, scalar_value

_CURVED = ("erf", "tanh", "sigmoid", "exp")
_MAX_STEPS = 16


def fuse_activations(logits: Node) -> Node:
    """Replaces each formula in one tensor that is GELU, its tanh form or SiLU.

    Like those, it may only have arithmetic around one curved function. It then has no step that a grid could miss.
    """
    formulas: dict[Node, tuple[Node, frozenset[Node]]] = {}  # For a function of one tensor, that tensor and the steps.
    found: dict[Node, Node] = {}
    for node in walk(logits):
        if not (
            node.data_dependent and node.dtype == torch.float32 and (kind_of(node) in _CURVED or _is_arithmetic(node))
        ):
            continue
        parts = [formulas.get(x, (x, frozenset())) for x in node.inputs if scalar_value(x) is None]
        steps = frozenset([node]).union(*(steps for _, steps in parts))
        curves = sum(kind_of(step) in _CURVED for step in steps)
        if len({x for x, _ in parts}) > 1 or curves > 1 or len(steps) > _MAX_STEPS:
            continue
        formulas[node] = parts[0][0], steps
        if curves and (activation := _recognise(node, parts[0][0])):
            found[node] = activation
            del formulas[node]
    return substitute(logits, found)


def _is_arithmetic(node: Node) -> bool:
    """A divisor must stay away from zero, where a term of any size could make a spike."""
    if kind_of(node) in ("div", "reciprocal") and node.inputs[-1].data_dependent:
        return bool(Ranges()(node.inputs[-1]).low >= 1)
    if kind_of(node) == "pow":
        return scalar_value(node.inputs[1]) in (2, 3)
    return kind_of(node) in ("add", "sub", "neg", "mul", "div")


def _recognise(node: Node, x: Node) -> Node | None:
    if x.dtype != torch.float32 or x.shape != node.shape:
        return None
    values = torch.linspace(-24, 24, 961, dtype=torch.float64).sinh() / 8  # Dense near zero, and out to ±10⁹.
    results = measure(node, {}, {x: values}).flatten()
    known = torch.where(results.isfinite(), results, values.relu())  # Where exp overflows, the original is broken.
    return next((Unary(kind, x) for kind, function in ACTIVATIONS.items() if agree(known, function(values))), None)
