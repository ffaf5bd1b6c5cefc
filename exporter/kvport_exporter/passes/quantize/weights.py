"""Giving a float graph packed weights."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from torch import Tensor

from kvport_exporter.ir.graph import substitute, walk
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant
from kvport_exporter.ir.packed import Matrix, Packed
from kvport_exporter.passes.quantize.balance import balance
from kvport_exporter.passes.quantize.calibrated import Rounded, calibrate
from kvport_exporter.passes.quantize.rounding import BLOCK, block_for, to_nearest
from kvport_exporter.passes.quantize.selection import Group, Selection, select
from kvport_exporter.progress import Progress, counting

PROMOTED_SHARE = 0.1
"""Of the weights of a calibrated int4 file, so many go back to 8 bits."""

Forms = dict[Constant, tuple[int, int]]
"""Each matrix's bits and block size."""


def quantize(logits: Node, bits: int, batches: list[Tensor], progress: Progress, fuses_experts: bool = False) -> Node:
    """With no batches to calibrate on, every weight is rounded to nearest."""
    if batches and bits == 4:
        return _compensated(balance(logits, batches, progress), batches, progress, fuses_experts)
    forms = _forms(select(logits, fuses_experts), bits)

    def packed_at_once(matrix: Constant, scaled: Tensor) -> Matrix:
        return to_nearest(scaled, *forms.pop(matrix)) if matrix in forms else scaled

    logits = balance(logits, batches, progress, packed_at_once)
    return with_packed(logits, _to_nearest(forms, progress))


def _compensated(logits: Node, batches: list[Tensor], progress: Progress, fuses_experts: bool) -> Node:
    chosen = select(logits, fuses_experts)
    blocks = {matrix: [group.block(4)] for group in chosen.body for matrix in group.matrices}
    ladders = calibrate(logits, blocks, batches, progress) if blocks else {}
    rounded = {matrix: only for matrix, (only,) in ladders.items()}
    eight_bits = _vocabulary(chosen, 4)
    eight_bits |= {one: (8, group.block(4)) for group in _most_harmed(chosen.body, rounded) for one in group.matrices}
    packed = {matrix: one.packed for matrix, one in rounded.items()}
    return with_packed(logits, packed | _to_nearest(eight_bits, progress))


def _forms(chosen: Selection, bits: int) -> Forms:
    body = {one: (bits, group.block(bits)) for group in chosen.body for one in group.matrices}
    return _vocabulary(chosen, bits) | body


def _vocabulary(chosen: Selection, bits: int) -> Forms:
    """Errors in the head and in embeddings reach the logits with nothing to average them out, so these keep 8 bits."""
    return {one: (8, block_for(one.shape[1], 4) if bits == 4 else BLOCK) for one in chosen.vocabulary}


def _to_nearest(forms: Forms, progress: Progress) -> dict[Constant, Packed]:
    return {one: to_nearest(one.value, *forms[one]) for one in counting(forms, "Rounding to nearest", progress)}


def with_packed(logits: Node, packed: Mapping[Constant, Packed]) -> Node:
    """Matrices that are given the same packed one share it."""
    constant = cache(Constant)
    replacements: dict[Node, Node] = {matrix: constant(weights) for matrix, weights in packed.items()}
    for node in walk(logits):  # What arrived packed may now take the fast kernel.
        if isinstance(node, Constant) and isinstance(node.value, Packed):
            replacements[node] = constant(replace(node.value, exact_activations=False))
    return substitute(logits, replacements)


def _most_harmed(groups: list[Group], rounded: Mapping[Constant, Rounded]) -> list[Group]:
    budget = PROMOTED_SHARE * sum(group.weights for group in groups)
    chosen = []
    for group in sorted(groups, key=lambda group: -sum(rounded[one].harm for one in group.matrices) / group.weights):
        if group.weights <= budget:
            budget -= group.weights
            chosen.append(group)
    return chosen
