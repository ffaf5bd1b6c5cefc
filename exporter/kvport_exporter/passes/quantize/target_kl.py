"""Searches for the fastest mix of block sizes and bits whose measured KL is within `--target-kl`.

A decode step reads every weight once, so a matrix costs its bytes and its blocks. Each matrix is quantized in several
forms, from 4 bits in wide blocks up to 8 bits. All upgrades from one form to a better one are ranked by the harm that
they remove for each byte that they add. Measuring real files then shows how many of them are needed.
"""

from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvport_exporter.ir.graph import substitute
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant
from kvport_exporter.ir.packed import BLOCKS, Packed
from kvport_exporter.passes.quantize.balance import balance
from kvport_exporter.passes.quantize.gptq import Rounded, calibrate
from kvport_exporter.passes.quantize.rounding import BLOCK, to_nearest
from kvport_exporter.passes.quantize.selection import Group, head_layer, select
from kvport_exporter.passes.quantize.weights import with_packed
from kvport_exporter.progress import Counted, Progress

_FINEST = 32  # Blocks of 16 are slower than 8 bits on some processors.
_BLOCK_BYTES = 12  # A block takes the kernel as long as so many more bytes: 6 to 25, by the processor.
_ATTEMPTS, _INTERPOLATED = 8, 3  # How many files are measured at most, and how many of them are interpolated.
_NEAR = 0.95  # A KL between this share of the target and the target ends the search.


class _Upgrade(NamedTuple):
    """Moving a group of matrices to a better form, which is an index into each one's list of forms."""

    group: Group
    form: int
    harm_removed: float
    bytes_added: float


def within_kl(
    logits: Node,
    target: float,
    batches: list[Tensor],
    measure: Callable[[Node], float],
    progress: Progress,
    fuses_experts: bool,
) -> Node:
    """Quantize the graph with the fewest upgrades that bring its KL, as `measure` gives it, within the target.

    If no mix is within the target, this returns the closest, which has 8 bits throughout.
    """
    logits = balance(logits, batches, progress)
    chosen, head = select(logits, fuses_experts), head_layer(logits)
    groups, tables = list(chosen.body), {one: to_nearest(one.value, 8, BLOCK) for one in chosen.vocabulary}
    eight_bits = {}
    if head and head.weight in tables:
        # Looking up a row costs a decode step nothing, so a tied embedding keeps 8 bits whatever becomes of the head.
        own = Constant(head.weight.value)
        logits = substitute(logits, {head: head.replace(weight=own)})
        groups.append(Group((own,)))
        eight_bits[own] = tables[head.weight]
    blocks = {matrix: _blocks(group) for group in groups for matrix in group.matrices}
    forms = calibrate(logits, blocks, batches, progress)
    for group in groups:
        for matrix in group.matrices:
            forms[matrix].append(Rounded(eight_bits.get(matrix) or to_nearest(matrix.value, 8, group.block(8)), 0.0))
    upgrades = [upgrade for group in groups for upgrade in _worthwhile(group, forms)]
    upgrades.sort(key=lambda upgrade: -upgrade.harm_removed / upgrade.bytes_added)

    @cache
    def graph(count: int) -> Node:
        upgraded = {matrix: upgrade.form for upgrade in upgrades[:count] for matrix in upgrade.group.matrices}
        return with_packed(logits, tables | {one: each[upgraded.get(one, 0)].packed for one, each in forms.items()})

    harm_left = list(accumulate((upgrade.harm_removed for upgrade in reversed(upgrades)), initial=0.0))[::-1]
    return graph(fewest_upgrades(harm_left, lambda count: measure(graph(count)), target, progress))


def fewest_upgrades(harm_left: list[float], kl_after: Callable[[int], float], target: float, progress: Progress) -> int:
    """Search for the number of upgrades. `harm_left[n]` is the estimate after n of them, and `kl_after(n)` measures.

    KL is nearly proportional to the harm left, so each attempt is interpolated between a miss and a hit.
    """
    miss, hit, count = -1, len(harm_left) - 1, 0
    kl = {hit: 0.0}
    for attempt in range(_ATTEMPTS):
        progress(Counted("Trying mixes of 4 and 8 bits", attempt, _ATTEMPTS))
        kl[count] = kl_after(count)
        miss, hit = (miss, count) if kl[count] <= target else (count, hit)
        if hit - miss <= 1 or kl[hit] >= _NEAR * target:
            break
        wanted = np.interp(target * (1 + _NEAR) / 2, [kl[hit], kl[miss]], [harm_left[hit], harm_left[miss]])
        count = next((one for one in range(miss + 1, hit) if harm_left[one] <= wanted), hit - 1)
        if attempt >= _INTERPOLATED:  # It is not proportional after all, and interpolation would creep.
            count = (miss + hit) // 2
    return hit


def _blocks(group: Group) -> list[int]:
    """List the group's 4-bit block sizes, fastest first. The fastest may be one that pads the width."""
    widest, width = group.block(8), group.matrices[0].shape[1]
    if len(group.matrices) == 1:
        widest = min(BLOCKS, key=lambda block: -(-width // block) * (block / 2 + _BLOCK_BYTES))
    return sorted({widest, min(widest, BLOCK), min(widest, _FINEST)}, reverse=True)


def _worthwhile(group: Group, forms: dict[Constant, list[Rounded]]) -> list[_Upgrade]:
    """List a group's upgrades up to 8 bits, skipping forms so that each removes less harm a byte than the last."""
    of_group = list(zip(*(forms[matrix] for matrix in group.matrices), strict=True))
    harm = [sum(one.harm for one in form) for form in of_group]
    size = [sum(_bytes(one.packed) for one in form) for form in of_group]
    upgrades: list[_Upgrade] = []
    at = 0
    while at < len(of_group) - 1:
        above = range(len(of_group) - 1, at, -1)
        options = [_Upgrade(group, form, harm[at] - harm[form], max(size[form] - size[at], 1.0)) for form in above]
        upgrades.append(max(options, key=lambda one: one.harm_removed / one.bytes_added))
        at = upgrades[-1].form
    return upgrades


def _bytes(packed: Packed) -> float:
    """Estimate the kernel's time for a matrix, in bytes read."""
    return packed.codes.numel() * packed.bits / 8 + packed.scales.numel() * _BLOCK_BYTES
