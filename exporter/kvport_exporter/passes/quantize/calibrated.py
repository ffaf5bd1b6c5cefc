"""4-bit weights that make up for their own rounding, and 8 bits where 4 cost most."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from kvport_exporter.ir.evaluate import Evaluation, on_tokens
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant
from kvport_exporter.ir.packed import Packed
from kvport_exporter.ir.sizes import counts_in
from kvport_exporter.passes.quantize.rounding import block_for, to_nearest, with_compensation
from kvport_exporter.passes.quantize.sensitivity import Sensitivity, measure_sensitivity

PROMOTED_SHARE = 0.1
"""Of the weights, so many go back to 8 bits."""


def calibrate(
    logits: Node, matrices: list[Constant], batches: list[Tensor], progress: Callable[[str], None]
) -> dict[Constant, Packed]:
    """All batches advance through the graph together, so only one layer's inputs are held at a time."""
    sensitivity = measure_sensitivity(logits, batches, progress)
    passes = [on_tokens(logits, ids) for ids in batches]
    remaining = Counter(node.weight for node in passes[0].order if isinstance(node, Linear) and node.weight in matrices)
    moments: dict[Node, Tensor] = {}
    outputs: dict[Node, Tensor] = {}
    packed: dict[Constant, Packed] = {}
    harm: dict[Constant, float] = {}
    for node in passes[0].order:
        if len(packed) == len(matrices):
            break
        if isinstance(node, Linear) and (matrix := node.weight) in remaining:
            moments[matrix] = moments.get(matrix, 0) + _moments(node, passes, sensitivity)
            outputs[matrix] = outputs.get(matrix, 0) + sensitivity.by_output.get(node, torch.zeros(node.shape[-1]))
            remaining[matrix] -= 1
            if not remaining[matrix]:  # A looped block's matrix waits for its last use.
                progress(f"Rounding weights ({len(packed) + 1} of {len(matrices)})")
                packed[matrix], harm[matrix] = _round(matrix.value, moments.pop(matrix), outputs.pop(matrix))
                rounded = packed[matrix].dequantize()  # Later layers see the inputs that they will really get.
                for one in passes:
                    one.values[matrix] = rounded
        for one in passes:
            one.compute(node)
    return packed | {matrix: to_nearest(matrix.value, 8, packed[matrix].block) for matrix in _most_harmed(harm)}


def _moments(layer: Linear, passes: list[Evaluation], sensitivity: Sensitivity) -> Tensor:
    """The sum of x xᵀ, each token weighted by how much the predictions depend on this layer's output for it."""
    total = torch.zeros(layer.weight.shape[1], layer.weight.shape[1])
    for one, weights in zip(passes, sensitivity.by_token[layer], strict=True):
        x = one.values[layer.x].flatten(0, -2)
        # Behind a router, earlier rounding sends other tokens here than those that were weighed.
        routed = any(map(counts_in, layer.shape))
        total.addmm_(x.T, x * (weights.mean().nan_to_num() if routed else weights[:, None]))
    return total


def _round(weight: Tensor, moments: Tensor, outputs: Tensor) -> tuple[Packed, float]:
    """Also gives the estimated rise in KL for each weight, up to a factor that all matrices share."""
    packed = with_compensation(
        weight, moments / moments.diagonal().mean().clamp(min=1e-30), block_for(weight.shape[1], 4)
    )
    error = packed.dequantize() - weight
    return packed, float(((error @ moments) * error).sum(1) @ outputs / outputs.sum().clamp(min=1e-30)) / weight.numel()


def _most_harmed(harm: dict[Constant, float]) -> list[Constant]:
    budget = PROMOTED_SHARE * sum(matrix.value.numel() for matrix in harm)
    chosen = []
    for matrix in sorted(harm, key=harm.__getitem__, reverse=True):
        if matrix.value.numel() <= budget:
            budget -= matrix.value.numel()
            chosen.append(matrix)
    return chosen
