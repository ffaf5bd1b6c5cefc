"""Defines the fork's linear layers, activations and norms.

Each linear layer takes `routed`, which in an expert marks the tokens that chose it.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kvport_models.families.reallm.config import Config
from kvport_models.families.reallm.quantization import WeightQuantizer, binary, extremes, round_linear, ternary


class Linear(nn.Linear):
    """A linear layer whose weight may be quantized once it is loaded."""

    weight_quantizer: WeightQuantizer | None = None

    def forward(self, x: Tensor, routed: Tensor | None = None) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class TernaryLinear(Linear):
    """BitNet b1.58: each token's input is rounded to 8 bits."""

    weight_quantizer = WeightQuantizer(ternary)

    def forward(self, x: Tensor, routed: Tensor | None = None) -> Tensor:
        scale = 127 / x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-5)
        return super().forward((x * scale).round().clamp(-128, 127) / scale)


class BinaryLinear(Linear):
    """BitNet: the output is scaled by its largest value over all rows and positions."""

    weight_quantizer = WeightQuantizer(binary)

    def forward(self, x: Tensor, routed: Tensor | None = None) -> Tensor:
        y = super().forward(x)
        return (y * 128 / (extremes(y.abs(), routed)[1] + 1e-5)).clamp(-128 + 1e-5, 128 - 1e-5)


class LegendreNetwork(nn.Module):
    """A Kolmogorov-Arnold network. Its polynomials see each channel scaled by its extremes over the sequence."""

    def __init__(self, inputs: int, outputs: int, config: Config) -> None:
        super().__init__()
        self.order = config.kan_poly_order
        stages = list(pairwise([inputs, *config.kan_middle_layers, outputs]))
        self.base_activation = ACTIVATIONS[config.kan_base_activation]()
        self.base_weights = nn.ParameterList(torch.empty(after, before) for before, after in stages)
        self.poly_weights = nn.ParameterList(torch.empty(after, before * (self.order + 1)) for before, after in stages)
        self.layer_norms = nn.ModuleList(nn.LayerNorm(after) for _, after in stages)

    def forward(self, x: Tensor, routed: Tensor | None = None) -> Tensor:
        for base, poly, norm in zip(self.base_weights, self.poly_weights, self.layer_norms, strict=True):
            x = self.base_activation(norm(F.linear(self.base_activation(x), base) + F.linear(self._basis(x), poly)))
        return x

    def _basis(self, x: Tensor) -> Tensor:
        least, most = x.amin(dim=1, keepdim=True), x.amax(dim=1, keepdim=True)
        u = 2 * (x - least) / (most - least).clamp(min=1e-6) - 1
        terms = [torch.ones_like(u), u]
        for n in range(1, self.order):
            terms.append(((2 * n + 1) * u * terms[-1] - n * terms[-2]) / (n + 1))
        return torch.stack(terms[: self.order + 1], dim=-1).flatten(-2)


_KINDS = {"linear": Linear, "quantized_linear": Linear, "bitlinear": BinaryLinear, "bitlinear_1p58": TernaryLinear}


def make_linear(projection: str, inputs: int, outputs: int, config: Config) -> nn.Module:
    """Build the kind of linear layer that the options choose for one of PROJECTIONS."""
    kind = config.linear_kind(projection)
    if kind == "kan":
        return LegendreNetwork(inputs, outputs, config)
    # SwiGLU does not pass `bias` on, so each kind's own default holds there.
    in_swiglu = projection.startswith("mlp") and config.mlp_variant == "swiglu"
    layer = _KINDS[kind](inputs, outputs, bias=kind != "linear" if in_swiglu else config.bias)
    if kind == "quantized_linear":
        layer.weight_quantizer = WeightQuantizer(round_linear, config.linear_rounding(projection))
    return layer


class SquaredReLU(nn.Module):
    """The square of ReLU."""

    def forward(self, x: Tensor) -> Tensor:
        return x.relu().square()


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "celu": nn.ELU,  # The same function when alpha is 1.
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "leaky_relu": nn.LeakyReLU,
    "mish": nn.Mish,
    "prelu": nn.PReLU,
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "rrelu": partial(nn.LeakyReLU, (1 / 8 + 1 / 3) / 2),  # In eval mode, the middle of its range of slopes.
    "selu": nn.SELU,
    "sigmoid": nn.Sigmoid,
    "silu": nn.SiLU,
    "softplus": nn.Softplus,
    "softsign": nn.Softsign,
    "squared_relu": SquaredReLU,
    "tanh": nn.Tanh,
}


def _rms(x: Tensor) -> Tensor:
    return x.pow(2).mean(-1, keepdim=True).sqrt()


def _partial_rms(x: Tensor, config: Config) -> Tensor:
    count = math.ceil(config.n_embd * config.prmsnorm_pct)
    return _rms(x[..., :count]) * math.sqrt(min(count, config.n_embd) / count)


def _k_rms(x: Tensor, config: Config) -> Tensor:
    count = min(config.krmsnorm_num, config.n_embd)
    part = x[..., :count] if config.krmsnorm_selection_type == "first" else x[..., config.n_embd - count :]
    if config.krmsnorm_quantize_type == "none":
        return _rms(part.half().float())
    codes = torch.iinfo(getattr(torch, config.krmsnorm_quantize_type))
    scale = (part.amax() - part.amin()) / (codes.max - codes.min)
    zero = codes.min - part.amin() / scale
    return (_rms((part / scale + zero).clamp(codes.min, codes.max).round()) - zero) * scale


_DIVISORS: dict[str, Callable[[Tensor, Config], Tensor]] = {
    "rmsnorm": lambda x, config: _rms(x),
    "prmsnorm": _partial_rms,
    "krmsnorm": _k_rms,
}


class RMSNorm(nn.Module):
    """RMSNorm over all channels or a part of them, with no epsilon."""

    def __init__(self, kind: str, config: Config) -> None:
        super().__init__()
        self.kind, self.config = kind, config
        has_gain = kind != "krmsnorm" or config.krmsnorm_enable_gain
        self.gain = nn.Parameter(torch.empty(config.n_embd)) if has_gain else None

    def forward(self, x: Tensor) -> Tensor:
        x = x / _DIVISORS[self.kind](x, self.config)
        return x if self.gain is None else x * self.gain


def make_norm(kind: str, config: Config) -> nn.Module:
    """Build the norm of this kind."""
    return nn.LayerNorm(config.n_embd, bias=config.bias) if kind == "layernorm" else RMSNorm(kind, config)
