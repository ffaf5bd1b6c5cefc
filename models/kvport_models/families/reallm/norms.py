"""The norms. The RMS kinds have no epsilon."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from kvport_models.families.reallm.config import Config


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
    def __init__(self, kind: str, config: Config) -> None:
        super().__init__()
        self.kind, self.config = kind, config
        has_gain = kind != "krmsnorm" or config.krmsnorm_enable_gain
        self.gain = nn.Parameter(torch.empty(config.n_embd)) if has_gain else None

    def forward(self, x: Tensor) -> Tensor:
        x = x / _DIVISORS[self.kind](x, self.config)
        return x if self.gain is None else x * self.gain


def make_norm(kind: str, config: Config) -> nn.Module:
    return nn.LayerNorm(config.n_embd, bias=config.bias) if kind == "layernorm" else RMSNorm(kind, config)
