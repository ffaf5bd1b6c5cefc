"""Recognising the steps between attention's two products as a causal softmax."""

import torch
from torch import Tensor

from kvport_exporter.ir.distance import depends_on_distance_alone
from kvport_exporter.ir.evaluate import agree, measure, noise
from kvport_exporter.ir.graph import region
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.sizes import BATCH, LENGTH, TOTAL, product, resolve, resolve_shape
from kvport_exporter.ir.stateful import Weighting
from kvport_exporter.ir.thresholds import is_threshold

_ELEMENTS = 1 << 22
_MIN_ROWS = 32
_MAX_SCORES = 1 << 29
"""How many scores are checked, at most, for a mask that is not known to be the same along each diagonal."""


def recognise_weighting(weights: Node, products: Node, positions: Node, context: int) -> Weighting | None:
    """Read the scale, cap and window from a few rows, then require them to explain rows across the whole context."""
    heads = resolve(product(products.shape[:-2]), {BATCH: 1})
    steps, stops = region(weights, lambda node: node.dependent and node is not products)
    is_regular = all(depends_on_distance_alone(table, positions) for table in stops if not table.dependent)
    if any(map(is_threshold, steps)) or (not is_regular and heads * context**2 > _MAX_SCORES):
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
    checked = _rows(context, heads, seen) if is_regular else torch.arange(context)
    for rows in checked.split(max(_ELEMENTS // (heads * context), 1)):
        values = (noise(heads, len(rows), 1) * 3 * noise(context).roll(int(rows[0]))) / scale
        found, expected = run(rows, values), form.weights(values, rows)
        if not agree(found, expected) or not torch.equal(found > 0, expected > 0):
            return None
    return form


def _rows(context: int, heads: int, window: int) -> Tensor:
    """Every row of a short context. Of a long one: both ends, the window's edge, and an even spread."""
    count = max(_ELEMENTS // (heads * context), _MIN_ROWS)
    edges = torch.tensor([0, 1, 2, window - 1, window, window + 1, context - 2])
    return (
        torch.cat([torch.linspace(0, context - 1, min(count, context)).round().long(), edges])
        .clamp(0, context - 1)
        .unique()
    )
