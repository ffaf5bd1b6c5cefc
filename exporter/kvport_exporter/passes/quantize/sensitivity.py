"""How much an error in each layer's output moves the model's predictions."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kvport_exporter.ir.evaluate import on_tokens
from kvport_exporter.ir.graph import walk_outside_bodies
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node, Values
from kvport_exporter.ir.sizes import unbacked_symbols
from kvport_exporter.progress import Progress, counting


@dataclass(frozen=True)
class Sensitivity:
    """The diagonal of the Fisher information of a linear layer's output, summed along one axis or the other."""

    by_token: Tensor
    """[batches, tokens]. Where a layer's inputs are not the batch's tokens, each place holds their mean."""
    by_output: Tensor

    def of_inputs(self, batch: int, count: int) -> Tensor:
        weights = self.by_token[batch]
        return weights[:count] if count <= len(weights) else weights[:1].expand(count)


def measure_sensitivity(logits: Node, batches: list[Tensor], progress: Progress) -> dict[Node, Sensitivity]:
    """Gradients of the log-probability of tokens drawn from the model itself.

    The results get their room first. Made between a pass's tensors, they would keep its memory from being reused.
    """
    tokens, generator = max(ids.numel() for ids in batches), torch.Generator().manual_seed(0)
    found: dict[Node, Sensitivity] = {
        node: Sensitivity(torch.zeros(len(batches), tokens), torch.zeros(node.shape[-1]))
        for node in walk_outside_bodies(logits)
        if isinstance(node, Linear) and node.data_dependent
    }

    def note(layer: Node, batch: int, gradient: Tensor) -> None:
        squares = gradient.flatten(0, -2).square().nan_to_num_(0, 0)
        found[layer].by_output.add_(squares.sum(0))
        # Behind a router, earlier rounding will send other tokens here than those that were weighed.
        if len(squares) == batches[batch].numel() and not any(map(unbacked_symbols, layer.shape)):
            found[layer].by_token[batch, : len(squares)] = squares.sum(1)
        else:
            found[layer].by_token[batch] = squares.sum() / max(len(squares), 1)

    def step(batch: int, node: Node, value: Values) -> Tensor:
        result = node.compute(value)
        if node in found:
            result.requires_grad_().register_hook(partial(note, node, batch))
        return result

    for batch, ids in enumerate(counting(batches, "Measuring sensitivity", progress)):
        with torch.enable_grad():
            _backward(on_tokens(logits, ids).finish(partial(step, batch)).flatten(0, 1), generator)
    return found


def _backward(scores: Tensor, generator: torch.Generator) -> None:
    chances = scores.detach().softmax(-1)
    drawn = torch.searchsorted(chances.cumsum(-1), torch.rand(len(chances), 1, generator=generator))
    chances.scatter_add_(1, drawn.clamp(max=chances.shape[1] - 1), -torch.ones(len(chances), 1))
    if scores.requires_grad:
        scores.backward(chances)
