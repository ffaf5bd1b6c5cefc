"""Recognising the steps between attention's two products as a causal softmax."""

import torch
from torch import Tensor

from kvport_exporter.ir.distance import depends_on_distance_alone
from kvport_exporter.ir.evaluate import measure, noise
from kvport_exporter.ir.graph import region
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Cast, Layout, Where, kind_of
from kvport_exporter.ir.ranges import MASK, Ranges
from kvport_exporter.ir.sizes import BATCH, LENGTH, TOTAL, product, resolve, resolve_shape
from kvport_exporter.ir.stateful import Weighting
from kvport_exporter.passes.fuse.biases import is_softmax

_ELEMENTS = 1 << 22
_MAX_SCORES = 1 << 29
"""How many scores are checked, at most, for a mask that is not known to be the same along each diagonal."""


def recognise_weighting(weights: Node, products: Node, positions: Node, context: int) -> Weighting | None:
    """The causal softmax that the steps from the products to the weights are, if they are one.

    They may only scale, cap, add tables and mask, and then take a softmax. The scale, cap and window are read from a
    few rows, and must explain every row, or every distance if the tables depend on nothing else.
    """
    heads = resolve(product(products.shape[:-2]), {BATCH: 1})
    steps, stops = region(weights, lambda node: node.dependent and node is not products)
    is_regular = all(depends_on_distance_alone(table, positions) for table in stops if not table.dependent)
    scores = {products}
    for step in steps:
        if _makes_scores(step) and all(x in scores for x in step.inputs if x.dependent):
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
    varying = [x for x in step.inputs if x.dependent]
    if len(varying) != 1:
        return False
    if isinstance(step, Where) or kind_of(step) == "maximum":
        fill = next((x for x in reversed(step.inputs) if not x.dependent), varying[0])
        return bool(Ranges()(fill).high <= (MASK if isinstance(step, Where) else -1e30))
    if isinstance(step, Cast):
        return step.dtype in (torch.float32, torch.float64)
    is_scaled = kind_of(step) == "div" and step.inputs[0].dependent
    return is_scaled or isinstance(step, Layout) or kind_of(step) in ("add", "sub", "mul", "neg", "tanh")
