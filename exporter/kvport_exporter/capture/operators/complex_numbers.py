"""Records complex operators and FFTs. ONNX has no complex type, so `ir/complex_numbers.py` later splits them in two."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvport_exporter.capture.operators.arithmetic import elementwise
from kvport_exporter.capture.operators.registry import axis_of, record, rule
from kvport_exporter.ir.ops import Fourier, Unary

rule("real")(lambda z: record(Unary, "real", z) if z.is_complex() else z)
rule("imag")(lambda z: record(Unary, "imag", z))
rule("view_as_complex")(lambda x: torch.complex(x[..., 0], x[..., 1]))
rule("view_as_real")(lambda z: torch.stack([torch.real(z), torch.imag(z)], -1))
rule("polar")(lambda size, angle: torch.complex(size * angle.cos(), size * angle.sin()))
rule("conj _conj conj_physical")(lambda z: torch.complex(torch.real(z), -torch.imag(z)) if z.is_complex() else z)
rule("angle")(lambda z: torch.atan2(torch.imag(z), torch.real(z)) if z.is_complex() else (z < 0) * torch.pi)
rule("log")(lambda z: torch.complex(z.abs().log(), z.angle()) if z.is_complex() else elementwise("log", z))


@rule("atan2")
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    slope = torch.where(x == 0, y.sign() * (torch.pi / 2), (y / x).atan())  # y / -0.0 would have the wrong sign.
    return torch.where(x >= 0, slope, torch.where(y >= 0, slope + torch.pi, slope - torch.pi))


def _transform(x: Tensor, period: int, dim: int, norm: str | None, inverse: bool) -> Tensor:
    """Record the Fourier transform of `x`, cut or padded with zeros to the period."""
    axis = axis_of(x, dim)
    padded = functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [0, period - x.shape[axis]])
    pairs = torch.view_as_real(padded) if x.is_complex() else torch.stack([padded, torch.zeros_like(padded)], -1)
    result: Tensor = record(Fourier, pairs, axis, inverse)
    power = {"ortho": 0.5, "forward": 1}.get(norm or "", 0)
    return torch.view_as_complex(result * period ** (power if inverse else -power) if power else result)


def _period(n: int | None, default: int) -> int:
    return default if n is None else n


rule("fft_fft")(lambda x, n=None, dim=-1, norm=None: _transform(x, _period(n, x.shape[dim]), dim, norm, False))
rule("fft_ifft")(lambda x, n=None, dim=-1, norm=None: _transform(x, _period(n, x.shape[dim]), dim, norm, True))


@rule("fft_rfft")
def _rfft(x: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    period = _period(n, x.shape[dim])
    return _transform(x, period, dim, norm, False).narrow(dim, 0, period // 2 + 1)


@rule("fft_irfft")
def _irfft(z: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
    """Record an inverse real FFT: each frequency that has a mirror image counts twice, and the real part is kept."""
    period = _period(n, 2 * (z.shape[dim] - 1))
    spectrum = z.movedim(dim, -1)[..., : period // 2 + 1]
    doubled = spectrum * torch.where(torch.arange(spectrum.shape[-1]) * 2 % period == 0, 1.0, 2.0)
    return torch.real(_transform(doubled, period, -1, norm, True)).movedim(-1, dim)
