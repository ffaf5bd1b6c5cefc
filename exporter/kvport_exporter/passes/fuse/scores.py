"""Recognising the steps between attention's two products as a causal softmax."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvport_exporter.ir import build
from kvport_exporter.ir.analysis.distance import depends_on_distance_alone
from kvport_exporter.ir.analysis.ranges import MASK, Ranges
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
    kind_of,
    scalar_value,
)
from kvport_exporter.ir.sizes import BATCH, LENGTH, TOTAL, product, resolve, resolve_shape
from kvport_exporter.ir.stateful import Weighting, with_sinks

_ELEMENTS = 1 << 22
_MAX_SCORES = 1 << 29
"""How many scores are checked, at most, for a mask that is not known to be the same along each diagonal."""


def recognise_weighting(weights: Node, products: Node, positions: Node, context: int) -> Weighting | None:
    """The causal softmax that the steps from the products to the weights are, if they are one.

    They may only scale, cap, add tables and mask, and then take a softmax. The scale, cap and window are read from a
    few rows, and must explain every row, or every distance if the tables depend on nothing else.
    """
    heads = resolve(product(products.shape[:-2]), {BATCH: 1})
    steps, stops = subgraph(weights, lambda node: node.data_dependent and node is not products)
    is_regular = all(depends_on_distance_alone(table, positions) for table in stops if not table.data_dependent)
    scores = {products}
    for step in steps:
        if _makes_scores(step) and all(x in scores for x in step.inputs if x.data_dependent):
            scores.add(step)
    caps = sum(kind_of(step) == "tanh" for step in scores)
    if caps > 1 or not is_softmax([step for step in steps if step not in scores]):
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


def _makes_scores(step: Node) -> bool:
    """Whether the step scales, caps, shifts or masks its one input that depends on the ids."""
    varying = [x for x in step.inputs if x.data_dependent]
    if len(varying) != 1:
        return False
    if isinstance(step, Where) or kind_of(step) == "maximum":
        fill = next((x for x in reversed(step.inputs) if not x.data_dependent), varying[0])
        return bool(Ranges()(fill).high <= (MASK if isinstance(step, Where) else -1e30))
    if isinstance(step, Cast):
        return step.dtype in (torch.float32, torch.float64)
    is_scaled = kind_of(step) == "div" and step.inputs[0].data_dependent
    return is_scaled or isinstance(step, Layout) or kind_of(step) in ("add", "sub", "mul", "neg", "tanh")


_MASKED = -1e8  # In float32, adding a product to such a score does not change it.
_FAINTEST_SINK = -23
"""A number added under the sum is a sink. Below 1e-10, float64 cannot measure it."""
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
    rest, stops = subgraph(weights, lambda node: node.data_dependent and node is not scores)
    added = [step for step in rest if kind_of(step) == "add" and any(kind_of(x) == "sum" for x in step.inputs)]
    if added and any(kind_of(step) == "amax" for step in rest):  # Then the term under the sum is no fixed sink.
        return None
    if not 0 < scale < torch.inf or products in rest or not is_softmax([step for step in rest if step not in added]):
        return None
    if not all(stop is scores or _is_uniform(stop) for stop in stops) or (sinks := _sinks(weights, scores)) is None:
        return None
    if added and not bool((sinks > _FAINTEST_SINK).all()):
        return None
    bias = substitute(scores, {products: build.full(products.shape, 0.0)})
    return Scores(scores, scale, bias, sinks.float() if sinks.isfinite().any() else None)


def is_softmax(steps: list[Node]) -> bool:
    """Whether the steps from the scores on are one softmax, or one exponential over its own sum, and nothing more.

    They may subtract the maximum, add sinks, and mask by a table.
    """
    curves = [step for step in steps if isinstance(step, Softmax) or kind_of(step) == "exp"]
    return len(curves) == 1 and all(step in curves or _is_around_softmax(step) for step in steps)


def _is_around_softmax(step: Node) -> bool:
    match step:
        case Cast():
            return step.dtype in (torch.float32, torch.float64)
        case Binary(kind="sub"):
            return kind_of(_unmoved(step.b)) == "amax"
        case Binary(kind="gt"):  # Whether a row sees any key.
            return kind_of(step.a) == "amax" and _number(step.b) == -torch.inf
        case Where():
            return any(_number(x) == 0 for x in (step.chosen, step.other))
        case Binary(kind="div"):
            return kind_of(_unmoved(step.b)) in ("sum", "add")
    return isinstance(step, Layout | Concat | Narrow) or kind_of(step) in ("amax", "sum", "mul", "reciprocal")


def _unmoved(node: Node) -> Node:
    return _unmoved(node.x) if isinstance(node, Layout) else node


def _factor(step: Node, x: Node) -> float | None:
    """What the step multiplies x by, if all else that it does is to add or mask."""
    others = [source for source in step.inputs if source is not x]
    laid_out = step.shape[-2:] == x.shape[-2:] and product(step.shape) == product(x.shape)
    if not laid_out or len(others) != len(step.inputs) - 1 or any(other.data_dependent for other in others):
        return None
    kind, number = kind_of(step), _number(others[-1]) if others else None
    if isinstance(step, Where) or kind == "maximum":
        return 1.0 if number is not None and number <= (_MASKED if kind == "" else -1e30) else None
    x_is_first = isinstance(step, Binary) and step.a is x
    if isinstance(step, Reshape) or kind == "add" or (kind == "sub" and x_is_first):
        return 1.0
    return number if kind == "mul" else 1 / number if kind == "div" and x_is_first and number else None


def _number(node: Node) -> float | None:
    return scalar_value(_unmoved(node))


def _is_uniform(node: Node) -> bool:
    return isinstance(_unmoved(node), Constant)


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
