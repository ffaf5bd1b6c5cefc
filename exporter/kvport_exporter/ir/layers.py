"""Declares the operators that stand for a whole layer, most of them with its weights."""

from dataclasses import dataclass
from math import inf
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from kvport_exporter.ir.node import Node, Values
from kvport_exporter.ir.ops import ACTIVATIONS, Constant, Typed
from kvport_exporter.ir.sizes import KEPT, quotient, resized


class Linear(Node):
    """A product with a constant matrix [out, in], which is what quantization packs."""

    x: Node
    weight: Constant
    bias: Constant | None = None

    def infer(self) -> Typed:
        return (*self.x.shape[:-1], self.weight.shape[0]), self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return functional.linear(value(self.x), value(self.weight), self.bias and value(self.bias))  # type: ignore[arg-type]


class QuantizedLinear(Node):
    """A linear layer whose weights arrived as codes. It becomes a `Linear` once its other fields are constants."""

    x: Node
    codes: Node
    scales: Node
    zeros: Node
    groups: Node
    bits: int

    def infer(self) -> Typed:
        return (*self.x.shape[:-1], self.codes.shape[0]), self.x.dtype


class Conv(Node):
    """A convolution of [batch, channels, ...] over any number of axes, with no bias."""

    x: Node
    weight: Node
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def infer(self) -> Typed:
        settings = zip(self.x.shape[2:], self.weight.shape[2:], self.stride, self.padding, self.dilation, strict=True)
        sizes = [
            quotient(size + 2 * pad - gap * (taps - 1) - 1 + step, step) for size, taps, step, pad, gap in settings
        ]
        return (self.x.shape[0], self.weight.shape[0], *sizes), self.x.dtype

    def compute(self, value: Values) -> Tensor:
        settings = self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups
        return torch.convolution(value(self.x), value(self.weight), None, *settings)


class Norm(Node):
    """Normalizes the last axis: layer norm if `centred`, and otherwise RMS norm, which has no bias."""

    x: Node
    weight: Constant
    bias: Constant | None
    epsilon: float
    centred: bool

    def infer(self) -> Typed:
        return self.x.shape, self.x.dtype

    def compute(self, value: Values) -> Tensor:
        bias = None if self.bias is None else value(self.bias)
        return normalized(value(self.x), value(self.weight), bias, self.epsilon, self.centred)


def normalized(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, centred: bool) -> Tensor:
    """Compute what `Norm` does, on real tensors."""
    if centred:
        return functional.layer_norm(x, x.shape[-1:], weight, bias, epsilon)
    return functional.rms_norm(x, x.shape[-1:], weight, epsilon)


class SwiGLU(Node):
    """Computes silu(gate) * up, where the last axis of `x` holds the gate and then the up projection."""

    x: Node

    def infer(self) -> Typed:
        return (*self.x.shape[:-1], self.x.shape[-1] // 2), self.x.dtype

    def compute(self, value: Values) -> Tensor:
        gate, up = value(self.x).chunk(2, -1)
        return functional.silu(gate) * up


class KeepLast(Node):
    """Keeps the last positions of [batch, length, ...], whose logits are wanted, and up to `earlier` before them."""

    x: Node
    earlier: int = 0

    def infer(self) -> Typed:
        return resized(self.x.shape, 1, KEPT + self.earlier), self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return value(self.x)[:, -value.size(KEPT) - self.earlier :]


@dataclass(frozen=True)
class Activation:
    """The function between an expert's two layers. For `swiglu`, the channels alternate between gate and value."""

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
    """A mixture of experts: for each token of `x` [tokens, width], the weighted sum of its chosen experts' outputs."""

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
        """The number of experts."""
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
