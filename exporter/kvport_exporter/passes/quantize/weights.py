"""Giving a float graph packed weights."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from torch import Tensor

from kvport_exporter.ir.graph import substitute, walk
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant
from kvport_exporter.ir.packed import Packed
from kvport_exporter.passes.quantize.balance import balance
from kvport_exporter.passes.quantize.calibrated import Rounded, calibrate
from kvport_exporter.passes.quantize.rounding import BLOCK, to_nearest
from kvport_exporter.passes.quantize.selection import Group, select
from kvport_exporter.progress import Progress, counting

PROMOTED_SHARE = 0.1
"""Of the weights of a calibrated int4 file, so many go back to 8 bits."""


def quantize(logits: Node, bits: int, batches: list[Tensor], progress: Progress, fuses_experts: bool = False) -> Node:
    """With no batches to calibrate on, every weight is rounded to nearest."""
    logits = balance(logits, batches, progress)
    chosen = select(logits, fuses_experts)
    packed: dict[Constant, Packed] = {}
    eight_bits = chosen.body if bits == 8 else []
    if batches and bits == 4 and chosen.body:
        blocks = {matrix: [group.block(4)] for group in chosen.body for matrix in group.matrices}
        rounded = {matrix: only for matrix, (only,) in calibrate(logits, blocks, batches, progress).items()}
        eight_bits = _most_harmed(chosen.body, rounded)
        packed = {matrix: one.packed for matrix, one in rounded.items()}
    # Errors in the head and in embeddings reach the logits with nothing to average them out, so these keep 8 bits.
    rest = dict.fromkeys(chosen.vocabulary, (8, BLOCK))
    rest |= {one: (4, group.block(4)) for group in chosen.body for one in group.matrices if one not in packed}
    rest |= {one: (8, group.block(bits)) for group in eight_bits for one in group.matrices}
    for matrix in counting(rest, "Rounding to nearest", progress):
        packed[matrix] = to_nearest(matrix.value, *rest[matrix])
    return with_packed(logits, packed)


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
