"""Recognises the ops between attention's two products as a causal softmax.

    products → scale, cap, add tables, mask → scores → softmax, perhaps with a sink for each head → weights

`recognise_weighting` finds a scale, a soft cap and a window, which need no bias tensor. `read_scores` handles any other
bias by position, such as ALiBi, and sinks. Its bias is the model's own ops on products of zero, so it is right at every
position, whatever the tables hold.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvport_exporter.ir import build
from kvport_exporter.ir.analysis.distance import depends_on_distance_alone
from kvport_exporter.ir.analysis.ranges import HUGE, MASK, STRONG_MASK, Ranges
from kvport_exporter.ir.evaluate import agree, measure, noise
from kvport_exporter.ir.graph import subgraph, substitute
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import (
    Binary,
    Cast,
    Concat,
    Constant,
    Layout,
    Narrow,
    Reshape,
    Softmax,
    Where,
    before_layouts,
    kind_of,
    scalar_value,
)
from kvport_exporter.ir.sizes import BATCH, LENGTH, TOTAL, product, resolve, resolve_shape
from kvport_exporter.ir.stateful import Weighting, with_sinks

_ELEMENTS = 1 << 22
_MAX_SCORES = 1 << 29
"""How many scores are checked, at most, for a mask that is not known to be the same along each diagonal."""


def recognise_weighting(weights: Node, products: Node, positions: Node, context: int) -> Weighting | None:
    """Return the causal softmax that the ops from the products to the weights compute, if they are one.

    They may only scale, cap, add tables and mask, and then take a softmax. The scale, cap and window are read from a
    few rows, and must explain every row, or every distance if the tables depend on nothing else.
    """
    heads = resolve(product(products.shape[:-2]), {BATCH: 1})
    nodes, stops = subgraph(weights, lambda node: node.data_dependent and node is not products)
    is_regular = all(depends_on_distance_alone(table, positions) for table in stops if not table.data_dependent)
    scores = {products}
    for op in nodes:
        if _makes_scores(op) and all(x in scores for x in op.inputs if x.data_dependent):
            scores.add(op)
    caps = sum(kind_of(op) == "tanh" for op in scores)
    if caps > 1 or not is_softmax([op for op in nodes if op not in scores]):
        return None
    if not is_regular and heads * context**2 > _MAX_SCORES:
        return None

    def run(rows: Tensor, values: Tensor) -> Tensor:
        sizes = {BATCH: 1, LENGTH: len(rows), TOTAL: values.shape[-1]}
        given = {products: values.reshape(resolve_shape(products.shape, sizes)), positions: rows[None]}
        return measure(weights, sizes, given).reshape(values.shape)

    def log_odds(lead: float) -> float:
        pair = run(torch.tensor([1]), torch.tensor([0, lead]).double().repeat(heads, 1, 1))[0, 0]
        return float(pair[1].log() - pair[0].log())

    scale, limit = log_odds(2**-10) * 2**10, log_odds(2.0**40)
    if not 0 < scale < torch.inf:
        return None
    seen = int(run(torch.tensor([context - 1]), torch.zeros(heads, 1, context).double())[0].count_nonzero())
    form = Weighting(scale, limit if 0 < limit < torch.inf else None, seen if 0 < seen < context else None)
    if bool(caps) != bool(form.softcap):
        return None
    checked = torch.tensor([0, context // 2, context - 1]) if is_regular else torch.arange(context)
    for rows in checked.split(max(_ELEMENTS // (heads * context), 1)):
        values = noise(heads, len(rows), 1).tanh() * 3 * noise(context).roll(int(rows[0])) / scale
        if not torch.allclose(run(rows, values), form.weights(values, rows), rtol=1e-5, atol=0):
            return None
    return form


def _makes_scores(op: Node) -> bool:
    """Whether the op scales, caps, shifts or masks its one input that depends on the ids."""
    varying = [x for x in op.inputs if x.data_dependent]
    if len(varying) != 1:
        return False
    if isinstance(op, Where) or kind_of(op) == "maximum":
        fill = next((x for x in reversed(op.inputs) if not x.data_dependent), varying[0])
        return bool(Ranges()(fill).high <= (MASK if isinstance(op, Where) else -HUGE))
    if isinstance(op, Cast):
        return op.dtype in (torch.float32, torch.float64)
    is_scaled = kind_of(op) == "div" and op.inputs[0].data_dependent
    return is_scaled or isinstance(op, Layout) or kind_of(op) in ("add", "sub", "mul", "neg", "tanh")


_FAINTEST_SINK = -23
"""A number added under the sum is a sink. Below 1e-10, float64 cannot measure it."""
_MAGNITUDES = torch.tensor([0.1, 1, 3, 10, 30], dtype=torch.float64)


@dataclass(frozen=True)
class Scores:
    """The input of a softmax: `node` is scale · products + bias."""

    node: Node
    scale: float
    bias: Node
    sinks: Tensor | None


def read_scores(weights: Node, products: Node, nodes: list[Node]) -> Scores | None:
    """Read the scale, bias and sinks from `nodes`, the ops from the products to the weights. None if they do more."""
    scores, scale = products, 1.0
    while len(following := [op for op in nodes if scores in op.inputs]) == 1:
        if (factor := _factor(following[0], scores)) is None:
            break
        scores, scale = following[0], scale * factor
    rest, stops = subgraph(weights, lambda node: node.data_dependent and node is not scores)
    added = [op for op in rest if kind_of(op) == "add" and any(kind_of(x) == "sum" for x in op.inputs)]
    if added and any(kind_of(op) == "amax" for op in rest):  # Then the term under the sum is no fixed sink.
        return None
    if not 0 < scale < torch.inf or products in rest or not is_softmax([op for op in rest if op not in added]):
        return None
    if (
        not all(stop is scores or isinstance(before_layouts(stop), Constant) for stop in stops)
        or (sinks := _sinks(weights, scores)) is None
    ):
        return None
    if added and not bool((sinks > _FAINTEST_SINK).all()):
        return None
    bias = substitute(scores, {products: build.full(products.shape, 0.0)})
    return Scores(scores, scale, bias, sinks.float() if sinks.isfinite().any() else None)


def is_softmax(nodes: list[Node]) -> bool:
    """Return whether the ops are one softmax, or one exponential over its own sum, and nothing more.

    They may subtract the maximum, add sinks, and mask by a table.
    """
    curves = [op for op in nodes if isinstance(op, Softmax) or kind_of(op) == "exp"]
    return len(curves) == 1 and all(op in curves or _is_around_softmax(op) for op in nodes)


def _is_around_softmax(op: Node) -> bool:
    match op:
        case Cast():
            return op.dtype in (torch.float32, torch.float64)
        case Binary(kind="sub"):
            return kind_of(before_layouts(op.b)) == "amax"
        case Binary(kind="gt"):  # Whether a row sees any key.
            return kind_of(op.a) == "amax" and _number(op.b) == -torch.inf
        case Where():
            return any(_number(x) == 0 for x in (op.chosen, op.other))
        case Binary(kind="div"):
            return kind_of(before_layouts(op.b)) in ("sum", "add")
    return isinstance(op, Layout | Concat | Narrow) or kind_of(op) in ("amax", "sum", "mul", "reciprocal")


def _factor(op: Node, x: Node) -> float | None:
    """Return what the op multiplies x by, if all else that it does is to add or mask."""
    others = [source for source in op.inputs if source is not x]
    laid_out = op.shape[-2:] == x.shape[-2:] and product(op.shape) == product(x.shape)
    if not laid_out or len(others) != len(op.inputs) - 1 or any(other.data_dependent for other in others):
        return None
    kind, number = kind_of(op), _number(others[-1]) if others else None
    if isinstance(op, Where) or kind == "maximum":
        return 1.0 if number is not None and number <= (STRONG_MASK if kind == "" else -HUGE) else None
    x_is_first = isinstance(op, Binary) and op.a is x
    if isinstance(op, Reshape) or kind == "add" or (kind == "sub" and x_is_first):
        return 1.0
    return number if kind == "mul" else 1 / number if kind == "div" and x_is_first and number else None


def _number(node: Node) -> float | None:
    return scalar_value(before_layouts(node))


def _sinks(weights: Node, scores: Node) -> Tensor | None:
    """Return the score that each head adds to its softmax, or −∞. None if the ops are no softmax."""
    heads = resolve(product(scores.shape[:-2]), {BATCH: 1})

    def run(values: Tensor) -> Tensor:
        sizes = {BATCH: 1, LENGTH: values.shape[1], TOTAL: values.shape[2]}
        given = {scores: values.reshape(resolve_shape(scores.shape, sizes))}
        return measure(weights, sizes, given).reshape(values.shape)

    sinks = (1 / run(torch.zeros(heads, 1, 1).double()).flatten() - 1).log()
    values = noise(heads, len(_MAGNITUDES), 13) * _MAGNITUDES[:, None]
    values[:, :, -3:] = -torch.inf
    return sinks if agree(run(values), with_sinks(values, sinks)) else None
