"""A mixture of experts as one operator."""

from dataclasses import dataclass
from math import inf
from typing import Literal

import torch
from torch import Tensor

from kvport_exporter.ir.node import Node, Values
from kvport_exporter.ir.ops import ACTIVATIONS, Constant, Typed


@dataclass(frozen=True)
class Activation:
    """What lies between an expert's two layers. For `swiglu`, gates and the values that they gate take turns."""

    kind: Literal["swiglu", "relu", "silu", "gelu_tanh"]
    alpha: float = 1.0
    beta: float = 0.0
    limit: float = inf

    def __call__(self, x: Tensor) -> Tensor:
        if self.kind != "swiglu":
            return ACTIVATIONS.get(self.kind, torch.relu)(x)
        gate, gated = x[..., 0::2].clamp(max=self.limit), x[..., 1::2].clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (gated + self.beta)


class Experts(Node):
    """For each token of `x` [tokens, width], the weighted sum of what its chosen experts make of it."""

    x: Node
    chosen: Node
    """[tokens, k], with no expert twice."""
    shares: Node
    """[tokens, k], none of them negative."""
    first: Constant
    first_bias: Constant | None
    second: Constant
    second_bias: Constant | None
    """The layers of all the experts, one expert's rows below another's."""
    activation: Activation

    @property
    def count(self) -> int:
        return self.second.shape[0] // self.x.shape[1]

    def infer(self) -> Typed:
        return self.x.shape, self.x.dtype

    def compute(self, value: Values) -> Tensor:
        def layer(x: Tensor, weight: Constant, bias: Constant | None, expert: int) -> Tensor:
            product = x @ value(weight).chunk(self.count)[expert].T
            return product if bias is None else product + value(bias).chunk(self.count)[expert]

        x = value(self.x)
        total = torch.zeros_like(x)
        for expert in range(self.count):
            tokens, ranks = torch.where(value(self.chosen) == expert)
            hidden = self.activation(layer(x[tokens], self.first, self.first_bias, expert))
            output = layer(hidden, self.second, self.second_bias, expert)
            total.index_add_(0, tokens, output * value(self.shares)[tokens, ranks, None])
        return total
