"""Rules for elementwise operators and reductions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvport_exporter.capture.rules import as_type, axis_of, rule
from kvport_exporter.capture.tensor import record
from kvport_exporter.ir import ops
from kvport_exporter.ir.node import Op

Dims = int | Sequence[int] | None


def _common_type(args: Sequence[Any]) -> torch.dtype:
    return torch.result_type(*args) if len(args) == 2 else args[0].dtype


def elementwise(op: Op, *args: Any, **options: Any) -> Any:
    if options:
        return NotImplemented
    dtype = torch.bool if op in ops.LOGIC else _common_type(args)
    if op in ops.FLOAT_MATH and not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.float32
    if dtype == torch.bool and op in ops.ARITHMETIC:
        return elementwise(op, *(as_type(arg, torch.int64) for arg in args)).bool()
    return record(op, *(as_type(arg, dtype) for arg in args))


def _bitwise(op: Op, *args: Any) -> Any:
    return elementwise(op, *args) if _common_type(args) == torch.bool else NotImplemented


_PLAIN: list[Op] = [*ops.FLOAT_MATH, *ops.ARITHMETIC, *ops.COMPARISONS, *ops.LOGIC, torch.complex, ops.silu]
for _op in _PLAIN:
    rule(_op.__name__)(partial(elementwise, _op))
for _name in ("and", "or", "xor", "not"):
    rule(f"bitwise_{_name} __{_name}__")(partial(_bitwise, getattr(torch, f"logical_{_name}")))

rule("add")(lambda a, b, alpha=1: elementwise(torch.add, a, b if alpha == 1 else b * alpha))
rule("sub")(lambda a, b, alpha=1: elementwise(torch.sub, a, b if alpha == 1 else b * alpha))
rule("rsub")(lambda a, b, alpha=1: elementwise(torch.sub, b, a if alpha == 1 else a * alpha))
rule("ne")(lambda a, b: ~elementwise(torch.eq, a, b))
rule("rsqrt")(lambda x: x.sqrt().reciprocal())
# In float32, the 1 would swallow a small x.
rule("log1p")(lambda x: (x.double() + 1).log().to(torch.result_type(x, 1.0)))
rule("expm1")(lambda x: (x.double().exp() - 1).to(torch.result_type(x, 1.0)))
rule("exp2")(lambda x: 2.0**x)
rule("log2")(lambda x: x.log() / math.log(2))
rule("log10")(lambda x: x.log() / math.log(10))
rule("erfc")(lambda x: 1 - x.erf())
rule("trunc")(lambda x: x.sign() * x.abs().floor())
rule("gelu")(lambda x, approximate="none": record(ops.gelu_tanh if approximate == "tanh" else ops.gelu, x))
rule("masked_fill")(lambda x, mask, value: torch.where(mask, as_type(value, x.dtype), x))
rule("clamp_min")(partial(elementwise, torch.maximum))
rule("clamp_max")(partial(elementwise, torch.minimum))


@rule("div")
def _div(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "trunc":
        return elementwise(torch.floor_divide, a - torch.fmod(a, b), b)
    return elementwise(torch.floor_divide if rounding_mode else torch.div, a, b)


@rule("where")
def _where(condition: Tensor, *choices: Any) -> Any:
    if not choices:
        return condition.nonzero().unbind(1)
    dtype = torch.result_type(*choices)
    return record(torch.where, condition.bool(), *(as_type(choice, dtype) for choice in choices))


@rule("clamp")
def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else elementwise(torch.maximum, x, low)
    return x if high is None else elementwise(torch.minimum, x, high)


@rule("rrelu")
def _rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, *_: Any) -> Tensor:
    return torch.where(x >= 0, x, x * ((lower + upper) / 2))


def _axes(x: Tensor, dim: Dims) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(axis_of(x, one) for one in dims) if x.ndim else []


def _reduce(kind: str, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    axes = _axes(x, dim)
    y = as_type(x, dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64))
    for axis in reversed(axes):
        y = record(ops.reduce, y, axis, kind)
    y = as_type(y, x.dtype) if kind in ("amax", "amin") else y
    return y if keepdim else y.squeeze(axes)


for _kind in ("sum", "mean", "prod", "amax", "amin"):
    rule(_kind)(partial(_reduce, _kind))
for _kind in ("argmax", "argmin"):
    rule(_kind)(
        lambda x, dim=None, keepdim=False, kind=_kind: _reduce(kind, x.flatten() if dim is None else x, dim, keepdim)
    )
rule("any")(lambda x, dim=None, keepdim=False: _reduce("amax", x.bool(), dim, keepdim))
rule("all")(lambda x, dim=None, keepdim=False: _reduce("amin", x.bool(), dim, keepdim))


def _extreme(kind: str, x: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return elementwise(getattr(torch, f"{kind}imum"), x, dim)
    values = _reduce(f"a{kind}", x, dim, keepdim)
    return values if dim is None else (values, _reduce(f"arg{kind}", x, dim, keepdim))


rule("max")(partial(_extreme, "max"))
rule("min")(partial(_extreme, "min"))


@rule("var")
def _var(x: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None) -> Tensor:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    count = math.prod(x.shape[axis] for axis in _axes(x, dim))
    squares = (x - _reduce("mean", x, dim, keepdim=True)).square()
    return _reduce("sum", squares, dim, keepdim) / (count - (int(unbiased) if correction is None else correction))


rule("std")(lambda *args, **options: _var(*args, **options).sqrt())


@rule("var_mean")
def _var_mean(x: Tensor, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None) -> Any:
    return _var(x, dim, unbiased, keepdim, correction), _reduce("mean", x, dim, keepdim)


@rule("linalg_vector_norm norm")
def _norm(x: Tensor, ord: float | None = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    x = as_type(x, dtype or x.dtype)
    if ord in (2, None):
        return _reduce("sum", x * x, dim, keepdim).sqrt()
    assert ord is not None
    if math.isinf(ord):
        return _reduce("amax" if ord > 0 else "amin", x.abs(), dim, keepdim)
    return _reduce("sum", x.abs() ** ord, dim, keepdim) ** (1 / ord)


@rule("softmax _softmax _safe_softmax")
def _softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return record(ops.softmax, as_type(x, dtype or x.dtype), axis_of(x, dim))


@rule("cumsum")
def _cumsum(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return record(ops.cumsum, as_type(x, dtype or (x.dtype if x.is_floating_point() else torch.int64)), axis_of(x, dim))


@rule("cumprod")
def _cumprod(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    sign = 1 - 2 * ((x < 0).cumsum(dim) % 2)
    return (
        as_type((sign * x.double().abs().log().cumsum(dim).exp()), dtype or x.dtype)
        if x.is_floating_point()
        else NotImplemented
    )


@rule("logcumsumexp")
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    steps = torch.arange(x.shape[dim])
    earlier = torch.where(steps <= steps[:, None], x.movedim(dim, -1)[..., None, :], -math.inf)
    return earlier.logsumexp(-1).movedim(-1, dim)


@rule("logsumexp")
def _logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    top = _reduce("amax", x, dim, keepdim=True).clamp(min=torch.finfo(x.dtype).min)
    total = _reduce("sum", (x - top).exp(), dim, keepdim=True).log() + top
    return total if keepdim else total.squeeze(_axes(x, dim))


@rule("topk")
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    indices = record(ops.top_indices, x, axis_of(x, dim), k, largest)
    return x.gather(dim, indices), indices


@rule("sort")
def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    return _topk(x, x.shape[dim], dim, descending)
