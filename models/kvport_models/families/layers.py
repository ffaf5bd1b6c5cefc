"""Provides the arithmetic that several families share."""

import torch
from torch import Tensor, nn


class RMSNorm(nn.Module):
    """RMSNorm with a learned scale and an epsilon of 1e-6."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


def linear(inputs: int, outputs: int) -> nn.Linear:
    """Return a linear layer with no bias."""
    return nn.Linear(inputs, outputs, bias=False)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Reshape [batch, length, heads · width] to [batch, heads, length, width]."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    """Reshape [batch, heads, length, width] to [batch, length, heads · width]."""
    return x.transpose(1, 2).flatten(2)


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Give each of `heads` query heads its group's key or value head."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)


def frequencies(width: int, base: float) -> Tensor:
    """Return RoPE's frequency for each pair of channels."""
    return 1.0 / base ** (torch.arange(0, width, 2, dtype=torch.float32) / width)


def rotary_angles(length: int, width: int, base: float) -> Tensor:
    """Return RoPE's angles, [length, width / 2]."""
    return torch.arange(length, dtype=torch.float32)[:, None] * frequencies(width, base)


def rotate_pairs(x: Tensor, angles: Tensor) -> Tensor:
    """Apply interleaved RoPE: rotate adjacent channels by `angles` [length, pairs]. Later ones pass unchanged."""
    width = 2 * angles.shape[-1]
    a, b, cos, sin = x[..., 0:width:2], x[..., 1:width:2], angles.cos(), angles.sin()
    rotated = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2)
    return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], dim=-1)
