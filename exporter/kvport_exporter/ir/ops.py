"""The primitives, each defined by what it computes in torch. One that works along an axis takes it second."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvport_exporter.ir.packed import Packed


def ids() -> Tensor:
    raise LookupError("The token ids are an input.")


def positions() -> Tensor:
    raise LookupError("The positions are an input.")


def constant(value: Tensor | Packed) -> Tensor:
    return value.dequantize() if isinstance(value, Packed) else value


def scalar(value: complex, dtype: torch.dtype) -> Tensor:
    return torch.tensor(value, dtype=dtype)


def arange(count: int) -> Tensor:
    return torch.arange(count)


def opaque(operator: Callable[..., Any], args: tuple, keywords: tuple, output: int | None) -> Tensor:
    """Any other torch operator. It can be evaluated into a table, but not lowered."""
    result = operator(*args, **dict(keywords))
    return result if output is None else result[output]


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.reshape(shape)


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    return x.permute(*order) if order else x


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.expand(shape)


def narrow(x: Tensor, axis: int, start: int, stop: int, step: int) -> Tensor:
    return x[(slice(None),) * axis + (slice(start, stop, step),)]


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return torch.cat(list(parts), axis)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def take(x: Tensor, axis: int, index: Tensor) -> Tensor:
    return x[(slice(None),) * axis + (index.reshape(-1),)].reshape(x.shape[:axis] + index.shape + x.shape[axis + 1 :])


def gather(x: Tensor, axis: int, index: Tensor) -> Tensor:
    return x.gather(axis, index)


def scatter(x: Tensor, axis: int, index: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    return x.scatter_add(axis, index, values) if accumulate else x.scatter(axis, index, values)


def lookup(x: Tensor, index: Tensor) -> Tensor:
    """The last axis of `index` addresses the leading axes of `x`."""
    return x[index.unbind(-1)]


def put(x: Tensor, index: Tensor, values: Tensor) -> Tensor:
    return x.index_put(index.unbind(-1), values)


def nonzero(x: Tensor) -> Tensor:
    return x.nonzero()


def reduce(x: Tensor, axis: int, kind: str) -> Tensor:
    """Keeps the axis. `kind` is sum, mean, prod, amax, amin, argmax or argmin."""
    return getattr(torch, kind)(x, axis, keepdim=True)


def softmax(x: Tensor, axis: int) -> Tensor:
    return x.softmax(axis)


def cumsum(x: Tensor, axis: int) -> Tensor:
    return x.cumsum(axis)


def top_indices(x: Tensor, axis: int, count: int, largest: bool) -> Tensor:
    return x.sort(dim=axis, descending=largest, stable=True).indices.narrow(axis, 0, count)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Both have at least two axes."""
    return a @ b


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A product with a constant matrix [out, in], which is what quantization packs."""
    return functional.linear(x, weight, bias)


def conv(x: Tensor, weight: Tensor, stride: tuple, padding: tuple, dilation: tuple, groups: int) -> Tensor:
    return torch.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups)


def recurrent(x: Tensor, kind: str, weights: Sequence[Tensor], initial: Sequence[Tensor], output: int) -> Tensor:
    """One layer and direction over [length, batch, width]. `output` 0 is every hidden state, and 2 the last cell."""
    state = list(initial) if kind == "lstm" else initial[0]
    return getattr(torch, kind)(x, state, list(weights), True, 1, 0.0, False, False, False)[output]


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, centred: bool) -> Tensor:
    """Over the last axis: layer norm if `centred`, and otherwise RMS norm, which has no bias."""
    if centred:
        return functional.layer_norm(x, x.shape[-1:], weight, bias, epsilon)
    return functional.rms_norm(x, x.shape[-1:], weight, epsilon)


def gelu(x: Tensor) -> Tensor:
    return functional.gelu(x)


def gelu_tanh(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def silu(x: Tensor) -> Tensor:
    return functional.silu(x)


def remember(x: Tensor, axis: int, role: str) -> Tensor:
    """The new positions, with the earlier ones in front. In torch there never are any."""
    return x


def keep_last(x: Tensor, count: int) -> Tensor:
    return x[:, -count:]


@dataclass(frozen=True)
class Attention:
    """Causal softmax attention, where each run of `heads / kv_heads` query heads shares its keys and values."""

    heads: int
    kv_heads: int
    width: int
    scale: float
    softcap: float | None
    window: int | None
    """How many keys a query sees, its own among them."""


def attention(operands: Sequence[Tensor], form: Attention, rotary: Sequence[Tensor]) -> Tensor:
    """Over rows [batch, length, heads × width]: queries, keys and values apart, or packed in one.

    `rotary` is empty, or cosines and sines [context, n] that turn each channel i < n with channel i + n.
    """
    split = torch.cat(list(operands), -1).unflatten(-1, (-1, form.width)).transpose(1, 2)
    q, k, v = split.split([form.heads, form.kv_heads, form.kv_heads], 1)
    length = q.shape[2]
    if rotary:
        q, k = (_rotate(x, rotary[0][:length], rotary[1][:length]) for x in (q, k))
    k, v = (x.repeat_interleave(form.heads // form.kv_heads, 1) for x in (k, v))
    weights = attention_weights(q @ k.transpose(2, 3), torch.arange(length), form.scale, form.softcap, form.window)
    return (weights @ v).transpose(1, 2).flatten(2)


def attention_weights(
    products: Tensor, rows: Tensor, scale: float, softcap: float | None, window: int | None
) -> Tensor:
    scores = torch.tanh(products * (scale / softcap)) * softcap if softcap else products * scale
    distance = rows[:, None] - torch.arange(scores.shape[-1])
    return scores.masked_fill((distance < 0) | (distance >= (window or scores.shape[-1])), -torch.inf).softmax(-1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b, rest = x.split([cos.shape[1], cos.shape[1], x.shape[-1] - 2 * cos.shape[1]], -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], -1)


def _named(names: str) -> frozenset[Callable[..., Tensor]]:
    return frozenset(getattr(torch, name) for name in names.split())


FLOAT_MATH = _named("div exp log sqrt reciprocal sin cos tan atan tanh sigmoid erf")
ARITHMETIC = _named("add sub mul pow maximum minimum remainder fmod floor_divide neg abs sign relu round floor ceil")
COMPARISONS = _named("eq lt le gt ge isnan isinf")
LOGIC = _named("logical_and logical_or logical_xor logical_not")
COMPLEX_PARTS = _named("complex real imag")
ELEMENTWISE = FLOAT_MATH | ARITHMETIC | COMPARISONS | LOGIC | COMPLEX_PARTS | {torch.where, cast, gelu, gelu_tanh, silu}
"""Their tensor arguments broadcast, and already have one type (but for the condition of `where`)."""
LAYOUT = frozenset({reshape, permute, expand})
ALONG_AXIS = frozenset({narrow, concat, take, gather, scatter, reduce, softmax, cumsum, top_indices})
