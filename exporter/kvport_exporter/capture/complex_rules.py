"""Rules for complex tensors, which ONNX lacks. `graph.real_parts` later splits them in two."""

import math
from typing import Any

import torch
from torch import Tensor

from kvport_exporter.capture.rules import rule
from kvport_exporter.capture.tensor import record

rule("real")(lambda z: record(torch.real, z) if z.is_complex() else z)
rule("imag")(lambda z: record(torch.imag, z))
rule("view_as_complex")(lambda x: torch.complex(x[..., 0], x[..., 1]))
rule("view_as_real")(lambda z: torch.stack([torch.real(z), torch.imag(z)], -1))
rule("polar")(lambda size, angle: torch.complex(size * angle.cos(), size * angle.sin()))
rule("conj _conj conj_physical")(lambda z: torch.complex(torch.real(z), -torch.imag(z)) if z.is_complex() else z)


def _angles(times: int, frequencies: int, period: int) -> Tensor:
    return (torch.arange(times)[:, None] * torch.arange(frequencies) % period) * (2 * math.pi) / period


def _scaled(x: Tensor, period: int, norm: str | None, inverse: bool) -> Tensor:
    if norm == "ortho":
        return x / math.sqrt(period)
    return x / period if inverse != (norm == "forward") else x


@rule("fft_rfft")
def _rfft(x: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """As a product with the Fourier matrix."""
    period = n or x.shape[dim]
    signal = x.movedim(dim, -1)[..., :period]
    angles = _angles(signal.shape[-1], period // 2 + 1, period)
    real, imaginary = (_scaled(signal @ wave, period, norm, False) for wave in (angles.cos(), -angles.sin()))
    return torch.complex(real, imaginary).movedim(-1, dim)


@rule("fft_irfft")
def _irfft(z: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
    period = n or 2 * (z.shape[dim] - 1)
    spectrum = z.movedim(dim, -1)[..., : period // 2 + 1]
    frequencies = torch.arange(spectrum.shape[-1])[:, None]
    mirrored = torch.where(frequencies * 2 % period == 0, 1.0, 2.0)
    angles = _angles(period, spectrum.shape[-1], period).T
    signal = torch.real(spectrum) @ (angles.cos() * mirrored) - torch.imag(spectrum) @ (angles.sin() * mirrored)
    return _scaled(signal, period, norm, True).movedim(-1, dim)
