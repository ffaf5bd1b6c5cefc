"""Turns scores into attention weights: by softmax, or by what the fork puts in its place.

Each function takes the scores and which keys are visible. Those that are a softmax in disguise are written as one.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kvport_models.families.reallm.config import Config

_BY_LENGTH = ("strongermax", "saturatingconsmax", "polymax", "vpolymax", "exppolymax", "relumax", "softplus")
"""The kinds that `div_by_seq_len` applies to."""


class Weighting(nn.Module):
    """Applies the variant that the options choose, and holds its learned terms."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        kind = config.softmax_variant_attn
        self.by_length = config.div_by_seq_len and kind in _BY_LENGTH
        self.beta = self._term(config.consmax_initial_beta, config.consmax_learnable_beta)
        self.gamma = self._term(config.consmax_initial_gamma, config.consmax_learnable_gamma)

    def _term(self, initial: float, learnable: bool) -> Tensor | float:
        kind = self.config.softmax_variant_attn
        stored = kind in ("consmax", "consmax_quan") or (kind == "saturatingconsmax" and learnable)
        return nn.Parameter(torch.empty(1)) if stored else initial

    def forward(self, scores: Tensor, visible: Tensor) -> Tensor:
        weights = WEIGHTINGS[self.config.softmax_variant_attn](scores, visible, self)
        return weights / scores.shape[-1] if self.by_length else weights

    @property
    def largest(self) -> float | None:
        """The weight that the first position gives its one key, if no weight can be larger."""
        config = self.config
        if config.softmax_variant_attn in ("softmax", "softermax", "sigsoftmax"):
            return 1.0
        bounded = config.softmax_variant_attn == "strongermax" and (
            config.strongermax_sum_to_1 or config.strongermax_use_xmax
        )
        return (
            1 / config.strongermax_divisor
            if bounded and not self.by_length and config.strongermax_divisor > 0
            else None
        )


def _softmax(scores: Tensor, visible: Tensor) -> Tensor:
    return scores.masked_fill(~visible, -math.inf).softmax(dim=-1)


def _strongermax(scores: Tensor, visible: Tensor, layer: Weighting) -> Tensor:
    config = layer.config
    scores = scores * math.log(config.strongermax_strength)
    if config.strongermax_sum_to_1:
        weights = _softmax(scores, visible)
    else:
        scores = scores.masked_fill(~visible, -math.inf)
        weights = (scores - scores.amax(dim=-1, keepdim=True) if config.strongermax_use_xmax else scores).exp()
    return weights if config.strongermax_divisor == 1 else weights / config.strongermax_divisor


def _consmax_power(scores: Tensor, layer: Weighting) -> Tensor:
    config = layer.config
    return ((scores - layer.beta) * (1.0 if config.consmax_use_euler_base else math.log(config.consmax_base))).exp()


def _consmax_quan(scores: Tensor, layer: Weighting) -> Tensor:
    beta, gamma = torch.as_tensor(layer.beta), torch.as_tensor(layer.gamma)
    return (scores - (beta * 100).round() / 100).exp() / ((gamma * 10).round() / 10)


def _saturating_consmax(scores: Tensor, layer: Weighting) -> Tensor:
    ceiling = layer.config.consmax_saturation + layer.config.consmax_initial_beta
    return torch.where(scores < ceiling, _consmax_power(scores, layer), ceiling) / layer.gamma


def _polymax(scores: Tensor, layer: Weighting) -> Tensor:
    config = layer.config
    x0, y0 = config.polymax_x_intercept, config.polymax_y_intercept
    slope = y0 / x0 if config.softmax_variant_attn == "vpolymax" else -y0 / x0
    curve = torch.where(scores > 0, scores.relu() ** config.polymax_power, slope * scores) + y0
    return torch.where(scores >= x0, curve, 0.0) / config.polymax_divisor


def _exppolymax(scores: Tensor, layer: Weighting) -> Tensor:
    config, power = layer.config, layer.config.exppolymax_power
    shift = 0.0 if power == 1 else power ** (-1 / (power - 1))
    rate = 1.0 if config.exppolymax_use_euler_base else math.log(config.exppolymax_base)
    rising = (scores.relu() + shift) ** power + config.exppolymax_y_intercept
    return torch.where(scores < 0, (scores * rate).exp(), rising) / config.exppolymax_divisor


def _each(weigh: Callable[[Tensor, Weighting], Tensor]) -> Callable[[Tensor, Tensor, Weighting], Tensor]:
    """Make a variant of a function that weighs each score by itself."""
    return lambda scores, visible, layer: weigh(scores, layer).masked_fill(~visible, 0.0)


WEIGHTINGS: dict[str, Callable[[Tensor, Tensor, Weighting], Tensor]] = {
    "softmax": lambda scores, visible, layer: _softmax(scores, visible),
    "softermax": lambda scores, visible, layer: _softmax(scores * math.log(2), visible),
    "sigsoftmax": lambda scores, visible, layer: _softmax(scores - F.softplus(-scores), visible),
    "strongermax": _strongermax,
    "consmax": _each(lambda scores, layer: _consmax_power(scores, layer) / layer.gamma),
    "consmax_quan": _each(_consmax_quan),
    "saturatingconsmax": _each(_saturating_consmax),
    "polymax": _each(_polymax),
    "vpolymax": _each(_polymax),
    "exppolymax": _each(_exppolymax),
    "relumax": _each(lambda scores, layer: scores.relu() / layer.config.relumax_divisor),
    "softplus": _each(lambda scores, layer: F.softplus(scores) / layer.config.softplus_divisor),
}
