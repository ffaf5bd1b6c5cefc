"""Rounds to 4 bits by GPTQ (Frantar et al., 2022), one layer after another, and estimates what that costs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from kvport_exporter.ir.evaluate import Evaluation, on_tokens
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant
from kvport_exporter.ir.packed import Packed
from kvport_exporter.passes.quantize.rounding import (
    TOP_CODE,
    fitted_block,
    in_blocks,
    in_rows,
    joined,
    search_scales,
    to_nearest,
)
from kvport_exporter.passes.quantize.sensitivity import Sensitivity, measure_sensitivity, position_groups
from kvport_exporter.progress import Counted, Progress

_DAMPING = 0.5
"""Added to the Hessian's diagonal, as a share of its mean. The usual 0.01 fits a few thousand tokens too closely."""
_ELEMENTS_AT_ONCE = 1 << 24
_STRIPE = 256  # The Hessian is computed in stripes of so many rows, each from its diagonal on.
_UNKNOWN_HARM = 1e30  # An error in a loop is fed back, so such a matrix is the first to get 8 bits.
_LEAST_WEIGHT = 1e-6  # So that an expert which the backward passes never reached still learns from its inputs.


class Rounded(NamedTuple):
    """A quantized matrix, and what it costs."""

    packed: Packed
    harm: float
    """The estimated rise in KL, up to a factor that all matrices share."""


class Gptq:
    """Rounds matrices column by column, and lets the columns that remain make up for each one's error.

    `hessian` is the sum of x xᵀ over the matrices' inputs. With its Cholesky factor L, an error E in the weights costs
    |E L|², in which column k of E L depends only on columns k and later. So columns are rounded from last to first,
    each to cancel what the later ones put there. That gives GPTQ's codes, and needs no inverse.
    """

    def __init__(self, hessian: Tensor) -> None:
        self._order = hessian.diagonal().argsort()  # The columns with the largest inputs are rounded first.
        self._unit = max(float(hessian.diagonal().mean()), 1e-30)
        damped = hessian[self._order].index_select(1, self._order).div_(self._unit)
        damped.diagonal().add_(_DAMPING)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if failed:
            lower = torch.linalg.cholesky(damped.double()).float()
        self._pivots = lower.diagonal().clone()
        self._feedback = lower.div_(self._pivots).T

    def round(self, weight: Tensor, block: int) -> tuple[Packed, Tensor]:
        """Quantize a matrix [out, in]. Also returns each output's squared error, summed over the Hessian's inputs."""
        block = fitted_block(weight.shape[1], block)
        parts = [self._round_rows(rows, block) for rows in in_rows(weight, _ELEMENTS_AT_ONCE)]
        return joined([part[:3] for part in parts], 4, weight.shape[1]), torch.cat([part[3] for part in parts])

    def _round_rows(self, weight: Tensor, block: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the codes, scales, zero points and squared errors of some rows."""
        unsorted = self._order.argsort()
        scales, zeros = search_scales(weight, block, self._pivots[unsorted])
        # All of these hold a column of the matrix in each row. Levels are codes less their zero point.
        errors = weight.T.clone(memory_format=torch.contiguous_format)[self._order]
        targets, levels = errors.clone(), torch.empty(errors.shape, dtype=torch.int8)
        grids = list(zip(*(x[..., 0].T.contiguous() for x in (scales, -zeros, TOP_CODE - zeros)), strict=True))
        block_of = (self._order // block).tolist()

        # Halving the columns again and again puts nearly all arithmetic into a few large products.
        pending = [(0, len(errors), len(errors))]
        while pending:
            start, stop, rounded_stop = pending.pop()
            if stop < rounded_stop:
                targets[start:stop].addmm_(self._feedback[start:stop, stop:rounded_stop], errors[stop:rounded_stop])
            if stop - start > 1:
                middle = (start + stop) // 2
                pending += [(start, middle, stop), (middle, stop, stop)]
                continue
            target, (scale, lowest, highest) = targets[start], grids[block_of[start]]
            levels[start] = level = (target / scale).round_().clamp_(lowest, highest)
            target.sub_(level.mul_(scale))
            errors[start].sub_(level)

        codes = (in_blocks(levels[unsorted].T, block) + zeros.char()).byte().contiguous()
        # What is left of the targets is E L over the pivots, so the cost needs no further product.
        damped_cost = self._pivots.square() @ targets.square_()
        return codes, scales, zeros, (damped_cost - _DAMPING * errors.square_().sum(0)).clamp_(min=0) * self._unit


@dataclass
class _SharedInputs:
    """Matrices that read the same inputs, as an MLP's gate and up projections do, and so share one Hessian.

    There are several inputs where a model applies one block several times.
    """

    layers: list[Linear] = field(default_factory=list)
    seen: set[Node] = field(default_factory=set)
    """The inputs that are in `hessian` so far."""
    hessian: Tensor | None = None


def calibrate(
    logits: Node, blocks: Mapping[Constant, Sequence[int]], batches: list[Tensor], progress: Progress
) -> dict[Constant, list[Rounded]]:
    """Round each matrix to 4 bits in each of its block sizes. One that only a loop's body uses is rounded to nearest.

    All batches advance through the graph together, so only one layer's inputs are held at a time. Later layers get
    the outputs of the rounded ones before them.
    """
    sensitivity = measure_sensitivity(logits, batches, progress)
    group_of = _group_by_inputs([layer for layer in sensitivity if layer.weight in blocks])
    found = {
        matrix: [Rounded(to_nearest(matrix.value, 4, block), _UNKNOWN_HARM) for block in sizes]
        for matrix, sizes in blocks.items()
        if matrix not in group_of
    }
    runs = [(ids.shape[1], on_tokens(logits, ids)) for ids in batches]
    for node in runs[0][1].order:
        if isinstance(node, Linear) and node in sensitivity and (group := group_of.get(node.weight)):
            if node.x not in group.seen:
                progress(Counted("Rounding weights", len(found), len(blocks)))
                _add_input(group, node.x, runs, sensitivity)
                if all(layer.x in group.seen for layer in group.layers):
                    found |= _round_group(group, blocks, sensitivity)
            if len(found) == len(blocks):
                break
            if node.weight in found:
                rounded = found[node.weight][0].packed.dequantize()
                for _, run in runs:
                    run.values[node.weight] = rounded
        for _, run in runs:
            run.compute(node)
    return found


def _group_by_inputs(layers: list[Linear]) -> dict[Constant, _SharedInputs]:
    inputs: dict[Constant, set[Node]] = {}
    for layer in layers:
        inputs.setdefault(layer.weight, set()).add(layer.x)
    groups = {frozenset(nodes): _SharedInputs() for nodes in inputs.values()}
    group_of = {matrix: groups[frozenset(nodes)] for matrix, nodes in inputs.items()}
    for layer in layers:
        group_of[layer.weight].layers.append(layer)
    return group_of


def _unit(group: _SharedInputs, sensitivity: Mapping[Linear, Sensitivity]) -> float:
    """Return the group's largest sensitivity. Measured against it, tiny gradients make no denormal numbers."""
    return max(1e-30, *(float(sensitivity[layer].by_position.max()) for layer in group.layers))


def _add_input(
    group: _SharedInputs, x: Node, runs: list[tuple[int, Evaluation]], sensitivity: Mapping[Linear, Sensitivity]
) -> None:
    """Add one input's tokens to the Hessian. Each counts as much as its position does, however large its values are."""
    by_position = torch.stack([sensitivity[layer].by_position for layer in group.layers if layer.x is x]).sum(0)
    lengths = (by_position / _unit(group, sensitivity)).clamp_(min=_LEAST_WEIGHT).sqrt_()
    rows = torch.cat([run(x).flatten(0, -2) for _, run in runs])
    groups = torch.cat([position_groups(x, run(x).shape, length) for length, run in runs])
    rows.mul_((lengths[groups] / rows.norm(dim=1).clamp_(min=1e-20))[:, None]).nan_to_num_(0, 0, 0)
    product = _gram_matrix(rows)
    group.hessian = product if group.hessian is None else product.add_(group.hessian)
    group.seen.add(x)


def _gram_matrix(rows: Tensor) -> Tensor:
    """Compute `rows.T @ rows` with half the arithmetic, since it is symmetric."""
    width = rows.shape[1]
    product = rows.new_empty(width, width)
    for start in range(0, width, _STRIPE):
        stop = start + _STRIPE
        product[start:stop, start:] = stripe = rows[:, start:stop].T @ rows[:, start:]
        product[stop:, start:stop] = stripe[:, _STRIPE:].T
    return product


def _round_group(
    group: _SharedInputs, blocks: Mapping[Constant, Sequence[int]], sensitivity: Mapping[Linear, Sensitivity]
) -> dict[Constant, list[Rounded]]:
    """Round the group's matrices. The Hessian has the sensitivity of all their outputs, so each takes its share."""
    assert group.hessian is not None
    gptq, group.hessian = Gptq(group.hessian), None
    by_output: dict[Constant, Tensor] = {}
    for layer in group.layers:
        by_output[layer.weight] = sensitivity[layer].by_output.double() + by_output.get(layer.weight, 0)
    total = max(sum(float(outputs.sum()) for outputs in by_output.values()), 1e-30)

    def rounded(matrix: Constant, block: int) -> Rounded:
        packed, errors = gptq.round(matrix.value, block)
        return Rounded(packed, float(errors.double() @ by_output[matrix]) / total * _unit(group, sensitivity))

    return {matrix: [rounded(matrix, block) for block in blocks[matrix]] for matrix in by_output}
