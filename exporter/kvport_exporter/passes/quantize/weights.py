"""Giving a float graph packed weights."""

from collections.abc import Callable
from dataclasses import replace

import torch

from kvport_exporter.ir.graph import substitute, walk
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant
from kvport_exporter.ir.packed import Packed
from kvport_exporter.passes.quantize.balance import balance
from kvport_exporter.passes.quantize.calibrated import calibrate
from kvport_exporter.passes.quantize.rounding import BLOCK, block_for, to_nearest
from kvport_exporter.passes.quantize.selection import select

_BALANCING_BATCHES = 4


def quantize(logits: Node, bits: int, batches: list[torch.Tensor], progress: Callable[[str], None]) -> Node:
    """With no batches to calibrate on, every weight is rounded to nearest."""
    if batches:
        progress("Balancing channels")
        logits = balance(logits, batches[:_BALANCING_BATCHES], select(logits).matrices)
    chosen = select(logits)
    # Errors in the head and in embeddings reach the logits with nothing to average them out, so these keep 8 bits.
    body = [matrix for matrix in chosen.matrices if matrix not in chosen.vocabulary]
    packed = calibrate(logits, body, batches, progress) if batches and bits == 4 and body else {}
    for index, matrix in enumerate(rest := [one for one in (*body, *chosen.vocabulary) if one not in packed]):
        progress(f"Rounding weights ({index + 1} of {len(rest)})")
        own_bits = bits if matrix in body else 8
        block = block_for(matrix.shape[1], bits) if matrix in body else BLOCK
        packed[matrix] = to_nearest(matrix.value, own_bits, block)
    for node in walk(logits):
        if isinstance(node, Constant) and isinstance(
            node.value, Packed
        ):  # It arrived packed, and may now take the fast kernel.
            packed[node] = replace(node.value, exact_activations=False)
    return substitute(logits, {matrix: Constant(weights) for matrix, weights in packed.items()})
