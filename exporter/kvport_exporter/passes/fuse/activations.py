"""Activations that were spelt out in elementwise steps."""

import torch

from kvport_exporter.ir import build, ops
from kvport_exporter.ir.evaluate import evaluate, in_float64
from kvport_exporter.ir.node import Node, substitute, walk
from kvport_exporter.passes.fuse.measure import agree

KNOWN = (ops.gelu, ops.gelu_tanh, ops.silu)
_CURVED = (torch.erf, torch.tanh, torch.sigmoid, torch.exp)


def fuse_activations(logits: Node) -> Node:
    argument: dict[Node, Node] = {}  # For a function of one tensor's elements, that tensor.
    curved: set[Node] = set()
    found = {}
    for node in walk(logits):
        if node.op not in ops.ELEMENTWISE or not node.dependent or node.dtype != torch.float32:
            continue
        varying = [source for source in node.inputs if not (source.is_constant and source.value.numel() == 1)]
        roots = {argument.get(source, source) for source in varying}
        if len(roots) > 1:
            continue
        argument[node] = roots.pop()
        if node.op in _CURVED or curved.intersection(varying):
            curved.add(node)
            if activation := _recognise(node, argument[node]):
                found[node] = activation
    return substitute(logits, found)


def _recognise(node: Node, x: Node) -> Node | None:
    if x.dtype != torch.float32 or x.shape != node.shape:
        return None
    values = torch.linspace(-8, 8, 321, dtype=torch.float64).sinh() / 8  # Dense near zero, and out to ±186.
    results = evaluate(node, {}, {x: values}, in_float64).flatten()
    return next((build.elementwise(known, x) for known in KNOWN if agree(results, known(values))), None)
