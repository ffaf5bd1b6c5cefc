"""Records elementwise operators, reductions, cumulative operators and sorting."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvport_exporter.capture.operators.registry import as_type, axis_of, common_type, record, rule
from kvport_exporter.capture.symbolic.tensor import TracedTensor, node_of
from kvport_exporter.capture.symbolic.torch_internals import outside_tracing
from kvport_exporter.ir import build, ops
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Binary, Cumsum, Reduce, Scalar, Softmax, TopIndices, Unary, Where
from kvport_exporter.ir.stateful import Argument, Result, Scan

Dims = int | Sequence[int] | None


def _common_type(args: Sequence[Any]) -> torch.dtype:
    return common_type(*args) if len(args) == 2 else args[0].dtype


def elementwise(op: str, *args: Any, **options: Any) -> Any:
    """Record an elementwise operator of one or two operands, with torch's type promotion."""
    if options:
        return NotImplemented
    dtype = torch.bool if op in ops.LOGIC else _common_type(args)
    if op in ops.FLOAT_MATH and not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.float32
    if dtype == torch.bool and op in ops.ARITHMETIC:
        return elementwise(op, *(as_type(arg, torch.int64) for arg in args)).bool()
    return record(Unary if len(args) == 1 else Binary, op, *(as_type(arg, dtype) for arg in args))


def _bitwise(op: str, *args: Any) -> Any:
    return elementwise(op, *args) if _common_type(args) == torch.bool else NotImplemented


for _name in (*ops.FLOAT_MATH, *ops.ARITHMETIC, *ops.COMPARISONS, *ops.LOGIC, "complex", "silu"):
    rule(_name)(partial(elementwise, _name))
for _name in ("and", "or", "xor", "not"):
    rule(f"bitwise_{_name} __{_name}__")(partial(_bitwise, f"logical_{_name}"))

rule("add")(lambda a, b, alpha=1: elementwise("add", a, b if alpha == 1 else b * alpha))
rule("sub")(lambda a, b, alpha=1: elementwise("sub", a, b if alpha == 1 else b * alpha))
rule("rsub")(lambda a, b, alpha=1: elementwise("sub", b, a if alpha == 1 else a * alpha))
rule("ne")(lambda a, b: ~elementwise("eq", a, b))
rule("isfinite")(lambda x: ~(x.isnan() | x.isinf()) if x.is_floating_point() else x == x)
rule("rsqrt")(lambda x: x.sqrt().reciprocal())
# In float32, the 1 would swallow a small x. In float64 it swallows a tiny one, whose result is x itself.
rule("log1p")(lambda x: torch.where(x.abs() < 1e-8, x, (x.double() + 1).log().to(torch.result_type(x, 1.0))))
rule("expm1")(lambda x: torch.where(x.abs() < 1e-8, x, (x.double().exp() - 1).to(torch.result_type(x, 1.0))))
rule("exp2")(lambda x: 2.0**x)
rule("log2")(lambda x: x.log() / math.log(2))
rule("log10")(lambda x: x.log() / math.log(10))
rule("trunc")(lambda x: x.sign() * x.abs().floor())
rule("gelu")(lambda x, approximate="none": record(Unary, "gelu_tanh" if approximate == "tanh" else "gelu", x))
rule("masked_fill")(lambda x, mask, value: torch.where(mask, as_type(value, x.dtype), x))
rule("clamp_min")(partial(elementwise, "maximum"))
rule("clamp_max")(partial(elementwise, "minimum"))


@rule("erfc")
def _erfc(x: Tensor) -> Tensor:
    """Record erfc. 1 - erf(x) loses the tail, which a logarithm shows, so Laplace's continued fraction gives that."""
    far = fraction = x.double().clamp(min=1.5)
    for depth in range(30, 0, -1):
        fraction = far + depth / 2 / fraction
    tail = (-far * far).exp() / (fraction * math.sqrt(math.pi))
    return torch.where(x > 1.5, tail.to(torch.result_type(x, 1.0)), 1 - x.erf())


@rule("softplus")
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Any:
    """Record softplus, unless its threshold is below 17. From there on it changes no float32 result."""
    return record(Unary, "softplus", x * beta) / beta if threshold >= 17 else NotImplemented


rule("log_sigmoid")(lambda x: -record(Unary, "softplus", -x))


@rule("div")
def _div(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "trunc":
        return elementwise("floor_divide", a - torch.fmod(a, b), b)
    return elementwise("floor_divide" if rounding_mode else "div", a, b)


@rule("where")
def _where(condition: Tensor, *choices: Any) -> Any:
    if not choices:
        return condition.nonzero().unbind(1)
    dtype = common_type(*choices)
    return record(Where, condition.bool(), *(as_type(choice, dtype) for choice in choices))


@rule("clamp")
def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else elementwise("maximum", x, low)
    return x if high is None else elementwise("minimum", x, high)


@rule("nan_to_num")
def _nan_to_num(
    x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    if not x.is_floating_point():
        return x
    y = torch.where(x.isnan(), nan or 0.0, x)
    for value, has_sign in ((posinf, x > 0), (neginf, x < 0)):
        y = y if value is None else torch.where(x.isinf() & has_sign, value, y)
    return y.clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)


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
        y = record(Reduce, y, axis, kind)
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
        return elementwise(f"{kind}imum", x, dim)
    values = _reduce(f"a{kind}", x, dim, keepdim)
    return values if dim is None else (values, _reduce(f"arg{kind}", x, dim, keepdim))


rule("max")(partial(_extreme, "max"))
rule("min")(partial(_extreme, "min"))


@rule("var")
def _var(x: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None) -> Tensor:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    count = math.prod(x.shape[axis] for axis in _axes(x, dim))
    deviations = x - _reduce("mean", x, dim, keepdim=True)
    squares = (deviations.abs() if x.is_complex() else deviations).square()
    return _reduce("sum", squares, dim, keepdim) / (count - (int(unbiased) if correction is None else correction))


rule("std")(lambda *args, **options: _var(*args, **options).sqrt())


@rule("var_mean")
def _var_mean(x: Tensor, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None) -> Any:
    return _var(x, dim, unbiased, keepdim, correction), _reduce(
        "mean", x, None if isinstance(dim, bool) else dim, keepdim
    )


@rule("softmax _softmax _safe_softmax")
def _softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return record(Softmax, as_type(x, dtype or x.dtype), axis_of(x, dim))


@rule("cumsum")
def _cumsum(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return record(Cumsum, as_type(x, dtype or (x.dtype if x.is_floating_point() else torch.int64)), axis_of(x, dim))


def _initial(state: Node, value: float) -> Node:
    return build.expand(Scalar(value, state.dtype), state.shape)


def _accumulate(x: Tensor, dim: int, start: float, combine: Callable[[Node, Node], Node]) -> Tensor:
    """Record a cumulative operator as a `Scan` that combines each entry with the result so far."""
    steps = node_of(x.movedim(dim, 0))
    step, state = (Argument(f"accumulated {name}", steps.shape[1:], x.dtype) for name in ("step", "state"))
    with outside_tracing():  # It may make constants.
        update = combine(state, step)
    scan = Scan((steps,), (_initial(state, start),), (step,), (state,), (update,), (update,))
    return TracedTensor(Result(scan, 0)).movedim(0, dim)


@rule("cumprod")
def _cumprod(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return _accumulate(as_type(x, dtype or (x.dtype if x.is_floating_point() else torch.int64)), dim, 1, build.mul)


def _running_extreme(kind: str, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    sign, whole = 1 if kind == "maximum" else -1, not x.is_floating_point()
    wide = x.long() if whole else x
    values = _accumulate(wide, dim, -sign * (1 << 62 if whole else math.inf), partial(Binary, kind))
    places = torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - 1 - axis_of(x, dim)))
    return as_type(values, x.dtype), _accumulate((wide == values) * places, dim, 0, partial(Binary, "maximum"))


rule("cummax")(partial(_running_extreme, "maximum"))
rule("cummin")(partial(_running_extreme, "minimum"))


@rule("logcumsumexp")
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Record logcumsumexp. A complex sum is carried as a share of the sum of its terms' magnitudes."""
    if not x.is_complex():
        return _accumulate(x, dim, -math.inf, build.log_add_exp)
    x = x.movedim(dim, -1)
    size = _logcumsumexp(torch.real(x), -1)
    share = (torch.real(x) - size).exp()
    real, imaginary = (_blend(share, part(torch.imag(x))) for part in (torch.cos, torch.sin))
    logs = torch.complex(size + (real * real + imaginary * imaginary).log() / 2, torch.atan2(imaginary, real))
    return logs.movedim(-1, dim)


def _blend(share: Tensor, x: Tensor) -> Tensor:
    """Record h = h + share · (x − h), along the last axis."""
    sequences = tuple(node_of(one.movedim(-1, 0)) for one in (share, x))
    rate, step, state = (Argument(f"blended {name}", sequences[0].shape[1:], x.dtype) for name in ("rate", "step", "h"))
    update = build.add(state, build.mul(rate, build.sub(step, state)))
    scan = Scan(sequences, (_initial(state, 0),), (rate, step), (state,), (update,), (update,))
    return TracedTensor(Result(scan, 0)).movedim(0, -1)


@rule("topk")
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    indices = record(TopIndices, x, axis_of(x, dim), k, largest)
    return x.gather(dim, indices), indices


@rule("sort")
def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    return _topk(x, x.shape[dim], dim, descending)
