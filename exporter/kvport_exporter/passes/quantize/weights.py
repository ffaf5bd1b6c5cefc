"""Replaces a float graph's matrices with int8 or int4 ones."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from torch import Tensor

from kvport_exporter.ir.graph import substitute, walk
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant
from kvport_exporter.ir.packed import Matrix, Packed
from kvport_exporter.passes.quantize.balance import balance
from kvport_exporter.passes.quantize.gptq import Rounded, calibrate
from kvport_exporter.passes.quantize.rounding import BLOCK, block_for, to_nearest
from kvport_exporter.passes.quantize.selection import Group, Selection, select
from kvport_exporter.progress import Progress, counting

_PROMOTED_SHARE = 0.1  # Of the weights of a calibrated int4 file, so many get 8 bits.

Forms = dict[Constant, tuple[int, int]]
"""Each matrix's bits and block size."""


def quantize(logits: Node, bits: int, batches: list[Tensor], progress: Progress, fuses_experts: bool = False) -> Node:
    """Quantize the graph's matrices to 4 or 8 bits. With no batches to calibrate on, each is rounded to nearest."""
    if batches and bits == 4:
        return _calibrated_int4(balance(logits, batches, progress), batches, progress, fuses_experts)
    forms = _forms(select(logits, fuses_experts), bits)

    def packed_at_once(matrix: Constant, scaled: Tensor) -> Matrix:
        """Round a matrix as soon as it is balanced, so that its float values need not be kept."""
        return to_nearest(scaled, *forms.pop(matrix)) if matrix in forms else scaled

    logits = balance(logits, batches, progress, packed_at_once)
    return with_packed(logits, _to_nearest(forms, progress))


def _calibrated_int4(logits: Node, batches: list[Tensor], progress: Progress, fuses_experts: bool) -> Node:
    """Round the body by GPTQ, and give 8 bits to the matrices that this harms most."""
    chosen = select(logits, fuses_experts)
    blocks = {matrix: [group.block(4)] for group in chosen.body for matrix in group.matrices}
    calibrated = calibrate(logits, blocks, batches, progress) if blocks else {}
    rounded = {matrix: only for matrix, (only,) in calibrated.items()}
    eight_bits = _vocabulary(chosen, 4)
    eight_bits |= {one: (8, group.block(4)) for group in _most_harmed(chosen.body, rounded) for one in group.matrices}
    packed = {matrix: one.packed for matrix, one in rounded.items()}
    return with_packed(logits, packed | _to_nearest(eight_bits, progress))


def _forms(chosen: Selection, bits: int) -> Forms:
    body = {one: (bits, group.block(bits)) for group in chosen.body for one in group.matrices}
    return _vocabulary(chosen, bits) | body


def _vocabulary(chosen: Selection, bits: int) -> Forms:
    """Give the head and the embeddings 8 bits: their errors reach the logits with nothing to average them out."""
    return {one: (8, block_for(one.shape[1], 4) if bits == 4 else BLOCK) for one in chosen.vocabulary}


def _to_nearest(forms: Forms, progress: Progress) -> dict[Constant, Packed]:
    return {one: to_nearest(one.value, *forms[one]) for one in counting(forms, "Rounding to nearest", progress)}


def with_packed(logits: Node, packed: Mapping[Constant, Packed]) -> Node:
    """Put the packed matrices into the graph. Two that are given the same one share it."""
    constant = cache(Constant)
    replacements: dict[Node, Node] = {matrix: constant(weights) for matrix, weights in packed.items()}
    for node in walk(logits):  # What arrived packed may now take the fast kernel.
        if isinstance(node, Constant) and isinstance(node.value, Packed):
            replacements[node] = constant(replace(node.value, exact_activations=False))
    return substitute(logits, replacements)


def _most_harmed(groups: list[Group], rounded: Mapping[Constant, Rounded]) -> list[Group]:
    """Choose the groups with the most harm for each weight, as far as the budget goes."""
    budget = _PROMOTED_SHARE * sum(group.weights for group in groups)
    chosen = []
    for group in sorted(groups, key=lambda group: -sum(rounded[one].harm for one in group.matrices) / group.weights):
        if group.weights <= budget:
            budget -= group.weights
            chosen.append(group)
    return chosen
