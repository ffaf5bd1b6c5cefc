"""How much an error in each layer's output moves the model's predictions."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kvport_exporter.ir.evaluate import on_tokens
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node, Values


@dataclass(frozen=True)
class Sensitivity:
    """The diagonal of the Fisher information of each linear layer's output, summed along one axis or the other."""

    by_token: dict[Node, list[Tensor]]
    """For each batch."""
    by_output: dict[Node, Tensor]


def measure_sensitivity(logits: Node, batches: list[Tensor], progress: Callable[[str], None]) -> Sensitivity:
    """Gradients of the log-probability of tokens drawn from the model itself."""
    found = Sensitivity(defaultdict(list), {})
    generator = torch.Generator().manual_seed(0)

    def note(layer: Node, gradient: Tensor) -> None:
        squares = gradient.flatten(0, -2).square().nan_to_num_(0, 0)
        found.by_token[layer][-1] = squares.sum(1)
        found.by_output[layer] = found.by_output.get(layer, 0) + squares.sum(0)

    def step(node: Node, value: Values) -> Tensor:
        result = node.compute(value)
        if isinstance(node, Linear) and node.dependent:
            found.by_token[node].append(torch.zeros(result.shape[:-1].numel()))
            result.requires_grad_().register_hook(partial(note, node))
        return result

    for index, ids in enumerate(batches):
        progress(f"Measuring sensitivity ({index + 1} of {len(batches)})")
        with torch.enable_grad():
            scores = on_tokens(logits, ids).finish(step).flatten(0, 1)
            with torch.no_grad():
                chances = scores.softmax(-1)
                drawn = torch.searchsorted(chances.cumsum(-1), torch.rand(len(chances), 1, generator=generator))
                chances.scatter_add_(1, drawn.clamp(max=chances.shape[1] - 1), -torch.ones(len(chances), 1))
            scores.backward(chances)
    return found
