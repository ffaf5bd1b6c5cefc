"""Reading one expert of a mixture: a layer, an activation that the kernel has, and a second layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import inf

import torch
from torch import Tensor

from kvport_exporter.ir.evaluate import agree, measure, noise, whole_sequences
from kvport_exporter.ir.experts import Activation
from kvport_exporter.ir.graph import region
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Binary, Layout, Narrow, kind_of, number_in
from kvport_exporter.ir.sizes import counts_in, resolve_shape

_CURVED = frozenset(["sigmoid", "silu", "gelu_tanh"])
_CLAMPS = frozenset(["minimum", "maximum", "relu"])
_MAGNITUDES = torch.tensor([1e-2, 0.3, 1, 1, 3, 10, 1e2, 1e4, 1e8, 1e16, 1e30, 1e38], dtype=torch.float64)
_MAX_NUMBERS = 4


@dataclass(frozen=True)
class Expert:
    firsts: tuple[Linear, ...]
    rows: Tensor
    """Of the first layers' stacked weights, in the order in which `activation` wants them."""
    activation: Activation
    second: Linear


def read_expert(second: Linear) -> Expert | None:
    steps, stops = region(second.x, _is_step)
    firsts = tuple(stop for stop in stops if isinstance(stop, Linear))
    numbers = {number_in(stop) for stop in stops if stop not in firsts}
    if len({first.x for first in firsts}) != 1 or None in numbers or len(numbers) > _MAX_NUMBERS:
        return None
    if sum(kind_of(step) in _CURVED for step in steps) > 1:
        return None
    counts = {count for node in steps for size in node.shape for count in counts_in(size)}
    sizes = whole_sequences(1, len(_MAGNITUDES)) | dict.fromkeys(counts, len(_MAGNITUDES))
    widths, leading = [first.shape[-1] for first in firsts], resolve_shape(firsts[0].shape[:-1], sizes)
    x = noise(*leading, sum(widths)).flatten(0, -2)
    x = x * _MAGNITUDES[torch.arange(len(x)) % len(_MAGNITUDES), None]
    given = {first: part.reshape(*leading, -1) for first, part in zip(firsts, x.split(widths, 1), strict=True)}
    found = measure(second.x, sizes, given).flatten(0, -2)  # type: ignore[arg-type]
    for rows, activation in _forms(sum(widths), second.x.shape[-1], [one for one in numbers if one is not None]):
        if agree(found, activation(x[:, rows])):
            return Expert(firsts, rows, activation, second)
    return None


def _is_step(node: Node) -> bool:
    """Whether the kernel has such a step: a product, a curve, a clamp, or the addition of a number."""
    adds_a_number = kind_of(node) == "add" and not all(x.dependent for x in node.inputs)
    return node.dependent and (kind_of(node) in ("mul", *_CURVED) or adds_a_number or _moves_or_clamps(node))


def _moves_or_clamps(node: Node) -> bool:
    """Samples reach a clamp of a layer's own output from both sides. They could miss a clamp of anything else."""
    if isinstance(node, Layout) or (isinstance(node, Narrow) and isinstance(node.x.shape[node.axis], int)):
        return True
    if kind_of(node) not in _CLAMPS or (isinstance(node, Binary) and node.a.dependent == node.b.dependent):
        return False
    return all(isinstance(stop, Linear) or not stop.dependent for stop in _before_moves_and_clamps(node))


def _before_moves_and_clamps(node: Node) -> list[Node]:
    return region(node, lambda step: isinstance(step, Layout | Narrow) or kind_of(step) in _CLAMPS)[1]


def _forms(outputs: int, hidden: int, numbers: list[float]) -> Iterator[tuple[Tensor, Activation]]:
    """Whatever the kernel can do with the numbers that occur in the steps."""
    rows = torch.arange(outputs)
    if outputs == hidden:
        yield from ((rows, Activation(kind)) for kind in ("relu", "silu", "gelu_tanh"))
    elif outputs == 2 * hidden:
        pairs = rows.view(2, -1).T, rows.view(-1, 2)
        orders = [order.flatten() for pair in pairs for order in (pair, pair.flip(1))]
        limits = [inf, *(number for number in numbers if number > 0)]
        for limit, alpha, beta, order in product(limits, [1.0, *numbers], [0.0, *numbers], orders):
            yield order, Activation("swiglu", alpha, beta, limit)
