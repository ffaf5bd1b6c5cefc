"""Measures how much an error in each linear layer's weights moves the model's predictions."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kvport_exporter.ir.evaluate import on_tokens
from kvport_exporter.ir.graph import walk_outside_bodies
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node, Values
from kvport_exporter.ir.sizes import BATCH, KEPT, LENGTH
from kvport_exporter.passes.quantize.selection import first_batches
from kvport_exporter.progress import Progress, counting

_GROUPS = 32
_POSITION_AXES = (LENGTH, KEPT, BATCH * LENGTH, BATCH * KEPT)


@dataclass(frozen=True)
class Sensitivity:
    """Two summaries of a linear layer's Fisher information. x is a token's input, and g the gradient of its output."""

    by_position: Tensor
    """The mean of |x|² |g|² over the tokens of each of the `position_groups`."""
    by_output: Tensor
    """The sum of g² over all tokens, for each output channel."""


def position_groups(x: Node, shape: torch.Size, length: int) -> Tensor:
    """Number the rows of `x` by their position in texts of `length` tokens: 0, 1, 2 to 3, 4 to 7, and so on.

    A text's first token is often an attention sink, with a thousand times the others' sensitivity. Finer groups would
    only hold the noise of the gradients. Rows that have no known position, as behind a router, are all in group 0.
    """
    groups = torch.zeros(shape[:-1], dtype=torch.int64)
    for axis, size in enumerate(x.shape[:-1]):
        if size in _POSITION_AXES:
            positions = torch.arange(shape[axis]) % length
            groups.movedim(axis, -1).copy_(positions.float().frexp().exponent)
    return groups.flatten()


def measure_sensitivity(logits: Node, batches: list[Tensor], progress: Progress) -> dict[Linear, Sensitivity]:
    """Backpropagate the log-probability of tokens that are drawn from the model's predictions on the first batches."""
    layers = [node for node in walk_outside_bodies(logits) if isinstance(node, Linear) and node.data_dependent]
    # Allocated first: among the activations of a pass, they would keep its memory from being reused.
    found = {layer: Sensitivity(torch.zeros(_GROUPS), torch.zeros(layer.shape[-1])) for layer in layers}
    counts = {layer: torch.zeros(_GROUPS) for layer in layers}

    def record(layer: Linear, groups: Tensor, input_squares: Tensor, gradient: Tensor) -> None:
        squares = gradient.flatten(0, -2).square().nan_to_num_(0, 0)
        found[layer].by_output.add_(squares.sum(0))
        found[layer].by_position.index_add_(0, groups, (squares.sum(1) * input_squares).nan_to_num_(0, 0))
        counts[layer].add_(groups.bincount(minlength=_GROUPS))

    def compute(length: int, node: Node, value: Values) -> Tensor:
        result = node.compute(value)
        if isinstance(node, Linear) and node in found:
            x = value(node.x).detach()
            hook = partial(record, node, position_groups(node.x, x.shape, length), x.norm(dim=-1).flatten().square())
            result.requires_grad_().register_hook(hook)
        return result

    generator = torch.Generator().manual_seed(0)
    for ids in counting(first_batches(batches), "Measuring sensitivity", progress):
        with torch.enable_grad():
            _backward(on_tokens(logits, ids).finish(partial(compute, ids.shape[1])).flatten(0, 1), generator)
    for layer in layers:
        found[layer].by_position.div_(counts[layer].clamp(min=1))
    return found


def _backward(logits: Tensor, generator: torch.Generator) -> None:
    """Draw a token at each position, and backpropagate its cross-entropy."""
    gradient = logits.detach().softmax(-1)
    drawn = torch.searchsorted(gradient.cumsum(-1), torch.rand(len(gradient), 1, generator=generator))
    gradient.scatter_add_(1, drawn.clamp(max=gradient.shape[1] - 1), -torch.ones(len(gradient), 1))
    if logits.requires_grad:
        logits.backward(gradient)
