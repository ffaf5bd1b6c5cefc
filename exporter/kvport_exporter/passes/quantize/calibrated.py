"""4-bit weights that make up for their own rounding, and what that rounding costs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kvport_exporter.ir.evaluate import Evaluation, on_tokens
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant
from kvport_exporter.ir.packed import Packed
from kvport_exporter.passes.quantize.rounding import Compensation, to_nearest
from kvport_exporter.passes.quantize.sensitivity import Sensitivity, measure_sensitivity
from kvport_exporter.progress import Counted, Progress

_ROWS_AT_ONCE = 1024
_UNKNOWN_HARM = 1e30  # An error in a loop is fed back, so such a matrix is the first to get 8 bits.


class Rounded(NamedTuple):
    packed: Packed
    harm: float
    """The estimated rise in KL, up to a factor that all matrices share."""


def calibrate(
    logits: Node, blocks: Mapping[Constant, Sequence[int]], batches: list[Tensor], progress: Progress
) -> dict[Constant, list[Rounded]]:
    """Rounds each matrix in each of its block sizes. One that only a loop's body uses is rounded to nearest.

    All batches advance through the graph together, so only one layer's inputs are held at a time.
    """
    sensitivity = measure_sensitivity(logits, batches, progress)
    passes = [on_tokens(logits, ids) for ids in batches]
    remaining = Counter(node.weight for node in sensitivity if isinstance(node, Linear) and node.weight in blocks)
    moments: dict[Node, Tensor] = {}
    outputs: dict[Node, Tensor] = {}
    found = {
        matrix: [Rounded(to_nearest(matrix.value, 4, block), _UNKNOWN_HARM) for block in sizes]
        for matrix, sizes in blocks.items()
        if matrix not in remaining
    }
    for node in passes[0].order:
        if isinstance(node, Linear) and (matrix := node.weight) in remaining:
            progress(Counted("Rounding weights", len(found), len(blocks)))
            moments[matrix] = _moments(node, passes, sensitivity[node]).add_(moments.get(matrix, 0))
            outputs[matrix] = outputs.get(matrix, 0) + sensitivity[node].by_output
            remaining[matrix] -= 1
            if not remaining[matrix]:  # A looped block's matrix waits for its last use.
                found[matrix] = _round(matrix.value, blocks[matrix], moments.pop(matrix), outputs.pop(matrix))
                if len(found) == len(blocks):
                    break
                rounded = found[matrix][0].packed.dequantize()  # Later layers see the inputs that they will get.
                for one in passes:
                    one.values[matrix] = rounded
        for one in passes:
            one.compute(node)
    return found


def _moments(layer: Linear, passes: list[Evaluation], sensitivity: Sensitivity) -> Tensor:
    """The sum of x xᵀ, each token weighted by how much the predictions depend on this layer's output for it."""
    width = layer.weight.shape[1]
    total = torch.zeros(width, width)
    for batch, one in enumerate(passes):
        x = one(layer.x).flatten(0, -2)
        weighted = x * sensitivity.of_inputs(batch, len(x))[:, None]
        for start in range(0, width, _ROWS_AT_ONCE):  # The upper half gives the lower.
            stop = start + _ROWS_AT_ONCE
            total[start:stop, start:].addmm_(x[:, start:stop].T, weighted[:, start:])
    return total.triu_().add_(total.triu(1).T)


def _round(weight: Tensor, blocks: Sequence[int], moments: Tensor, outputs: Tensor) -> list[Rounded]:
    compensation, shares = Compensation(moments), outputs / outputs.sum().clamp(min=1e-30)

    def harm(packed: Packed, rows: slice) -> float:
        piece = replace(packed, codes=packed.codes[rows], scales=packed.scales[rows], zeros=packed.zero_points[rows])
        error = piece.dequantize() - weight[rows]
        return float(((error @ moments) * error).sum(1) @ shares[rows])

    pieces = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(weight), _ROWS_AT_ONCE)]
    every = (compensation.round(weight, block) for block in blocks)
    return [Rounded(packed, sum(harm(packed, rows) for rows in pieces)) for packed in every]
