"""Attention whose scores get a bias by position, such as ALiBi, or whose softmax has a sink.

    products → scale, add tables, mask → scores → softmax, perhaps with one more score for each head → weights

The first stretch is followed step by step, and its bias is those same steps on products of zero. So it is right at
every position, whatever the tables hold. The second stretch is read by value.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvport_exporter.ir import build
from kvport_exporter.ir.evaluate import agree, measure, noise
from kvport_exporter.ir.graph import region, substitute
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Binary, Constant, Layout, Reshape, Where, kind_of, number_in
from kvport_exporter.ir.sizes import BATCH, LENGTH, TOTAL, product, resolve, resolve_shape
from kvport_exporter.ir.stateful import with_sinks
from kvport_exporter.ir.thresholds import is_threshold

_MASKED = -1e8  # Adding a product to such a score leaves it masked.
_MAGNITUDES = torch.tensor([0.1, 1, 3, 10, 30], dtype=torch.float64)


@dataclass(frozen=True)
class Scores:
    """`node` is scale · products + bias."""

    node: Node
    scale: float
    bias: Node
    sinks: Tensor | None


def read_scores(weights: Node, products: Node, steps: list[Node]) -> Scores | None:
    """`steps` are the nodes from the products to the weights."""
    scores, scale = products, 1.0
    while len(following := [step for step in steps if scores in step.inputs]) == 1:
        if (factor := _factor(following[0], scores)) is None:
            break
        scores, scale = following[0], scale * factor
    rest, stops = region(weights, lambda node: node.dependent and node is not scores)
    if not 0 < scale < torch.inf or products in rest or any(map(is_threshold, rest)):
        return None
    if not all(stop is scores or _is_uniform(stop) for stop in stops) or (sinks := _sinks(weights, scores)) is None:
        return None
    bias = substitute(scores, {products: build.full(products.shape, 0.0)})
    return Scores(scores, scale, bias, sinks.float() if sinks.isfinite().any() else None)


def _factor(step: Node, x: Node) -> float | None:
    """What the step multiplies x by, if all else that it does is to add or mask."""
    others = [source for source in step.inputs if source is not x]
    laid_out = step.shape[-2:] == x.shape[-2:] and product(step.shape) == product(x.shape)
    if not laid_out or len(others) != len(step.inputs) - 1 or any(other.dependent for other in others):
        return None
    kind, number = kind_of(step), _number(others[-1]) if others else None
    if isinstance(step, Where) or kind == "maximum":
        return 1.0 if number is not None and number <= (_MASKED if kind == "" else -1e30) else None
    x_is_first = isinstance(step, Binary) and step.a is x
    if isinstance(step, Reshape) or kind == "add" or (kind == "sub" and x_is_first):
        return 1.0
    return number if kind == "mul" else 1 / number if kind == "div" and x_is_first and number else None


def _number(node: Node) -> float | None:
    return _number(node.x) if isinstance(node, Layout) else number_in(node)


def _is_uniform(node: Node) -> bool:
    return isinstance(node, Constant) or (isinstance(node, Layout) and _is_uniform(node.x))


def _sinks(weights: Node, scores: Node) -> Tensor | None:
    """The score that each head adds to its softmax, or −∞. None if the steps are no softmax."""
    heads = resolve(product(scores.shape[:-2]), {BATCH: 1})

    def run(values: Tensor) -> Tensor:
        sizes = {BATCH: 1, LENGTH: values.shape[1], TOTAL: values.shape[2]}
        given = {scores: values.reshape(resolve_shape(scores.shape, sizes))}
        return measure(weights, sizes, given).reshape(values.shape)

    sinks = (1 / run(torch.zeros(heads, 1, 1).double()).flatten() - 1).log()
    values = noise(heads, len(_MAGNITUDES), 13) * _MAGNITUDES[:, None]
    values[:, :, -3:] = -torch.inf
    return sinks if agree(run(values), with_sinks(values, sinks)) else None
