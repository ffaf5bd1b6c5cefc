"""Records matrix products, attention, norms, convolutions, pooling and recurrent layers."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvport_exporter.capture.operators.layout import narrow
from kvport_exporter.capture.operators.registry import record, rule
from kvport_exporter.capture.readback.reader import READER
from kvport_exporter.capture.symbolic.guards import GUARDS
from kvport_exporter.capture.symbolic.tensor import node_of
from kvport_exporter.ir.layers import Conv, QuantizedLinear
from kvport_exporter.ir.ops import Constant, Matmul
from kvport_exporter.ir.sizes import LENGTH, has
from kvport_exporter.ir.stateful import RecurrentLayer, Result


@rule("matmul mm bmm mv dot")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Record a matrix product, in which either side may be a vector."""
    if b.ndim == 1:
        return matmul(a, b[:, None]).squeeze(-1)
    return matmul(a[None], b).squeeze(-2) if a.ndim == 1 else record(Matmul, a, b)


@rule("addmm")
def _add_product(base: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = matmul(a, b) * alpha
    return product + base * beta if beta else product


@rule("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = matmul(x, weight.t())
    return product if bias is None else product + bias


@rule("_grouped_mm")
def _grouped_product(
    rows: Tensor, weights: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Any:
    """Record a product in which each group of consecutive rows has its own matrix. `offs` has the groups' ends."""
    if offs is None or bias is not None or (rows.ndim, weights.ndim) != (2, 3):
        return NotImplemented
    bounds = pairwise([0, *READER.get().values(offs.long(), Tensor.tolist, list)])  # type: ignore[arg-type]
    groups = [narrow(rows, 0, start, stop) for start, stop in bounds]
    products = [matmul(group.float(), weight.float()) for group, weight in zip(groups, weights, strict=True)]
    return torch.cat(products).to(out_dtype or rows.dtype)


rule("packed_linear")(partial(record, QuantizedLinear))


@rule("einsum")
def _einsum(equation: str, operands: Sequence[Tensor], path: Any = None) -> Any:
    """Record an einsum as broadcasting products, pair by pair.

    Torch's decomposition merges heads with positions, which would hide attention from the passes.
    """
    terms, result = _spell_out(equation, operands)
    if any(len(set(term)) < len(term) for term in terms):
        return NotImplemented
    x, labels = operands[0], terms[0]
    for index in range(1, len(terms)):
        later = result + "".join(terms[index + 1 :])
        x, labels = _contract(x, labels, operands[index], terms[index], later)
    x, labels = _sum_unless(x, labels, result)
    return x.permute([labels.index(label) for label in result])


def _spell_out(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """Give the axes of an ellipsis the labels 9, 8, … from the right, and make an implied result explicit."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    spans = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=True)]
    if not arrow:
        result = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    digits = "0123456789"
    spelt = [term.replace("...", digits[10 - span :]) for term, span in zip(terms, spans, strict=True)]
    return spelt, result.replace("...", digits[10 - max(spans) :])


def _sum_unless(x: Tensor, labels: str, needed: str) -> tuple[Tensor, str]:
    summed = [axis for axis, label in enumerate(labels) if label not in needed]
    return x.sum(summed) if summed else x, "".join(label for label in labels if label in needed)


def _contract(a: Tensor, left: str, b: Tensor, right: str, later: str) -> tuple[Tensor, str]:
    a, left = _sum_unless(a, left, right + later)
    b, right = _sum_unless(b, right, left + later)
    inner = [label for label in left if label not in later]
    outer = sorted(set(left + right) - set(inner), key=later.index)
    if not inner:
        return _arranged(a, left, [[one] for one in outer]) * _arranged(b, right, [[one] for one in outer]), "".join(
            outer
        )
    rows = _positions_last([label for label in outer if label not in right], a, left)[-1:]
    columns = [label for label in outer if label not in left]
    is_weight = isinstance(node_of(b), Constant)
    columns = columns if is_weight else _positions_last(columns, b, right)[-1:]
    batch = [[label] for label in outer if label not in rows + columns]
    product = matmul(_arranged(a, left, [*batch, rows, inner]), _arranged(b, right, [*batch, inner, columns]))
    sizes = [a.shape[left.index(label)] for label in rows] + [b.shape[right.index(label)] for label in columns]
    return product.reshape(*product.shape[:-2], *sizes), "".join([label for (label,) in batch] + rows + columns)


def _positions_last(chosen: list[str], x: Tensor, labels: str) -> list[str]:
    sizes, length = dict(zip(labels, node_of(x).shape, strict=True)), GUARDS.get().sizes[LENGTH]
    return sorted(chosen, key=lambda label: (has(sizes[label], LENGTH), sizes[label] == length))


def _arranged(x: Tensor, labels: str, groups: list[list[str]]) -> Tensor:
    """Give `x` one axis for each group of labels, of size 1 where it has none of them."""
    axes = [[labels.index(label) for label in group if label in labels] for group in groups]
    return x.permute([axis for group in axes for axis in group]).reshape(
        [math.prod(x.shape[axis] for axis in group) for group in axes]
    )


@rule("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = matmul(query, key.transpose(-1, -2)) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = torch.where(torch.arange(key.shape[-2]) <= torch.arange(query.shape[-2])[:, None], scores, -math.inf)
    if mask is None:
        return matmul(scores.softmax(-1), value)
    scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    sees_any = scores.amax(-1, keepdim=True) > -math.inf  # Torch gives zeros for a row that sees nothing.
    return matmul(torch.where(sees_any, scores.softmax(-1), 0.0), value)


def _normalize(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, epsilon: float, centred: bool) -> Tensor:
    axes = list(range(-len(shape), 0))
    x = x - x.mean(axes, keepdim=True) if centred else x
    x = x / ((x * x).mean(axes, keepdim=True) + epsilon).sqrt()
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@rule("layer_norm")
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    return _normalize(x, shape, weight, bias, eps, centred=True)


@rule("rms_norm")
def _rms_norm(x: Tensor, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Tensor:
    return _normalize(x, shape, weight, None, torch.finfo(x.dtype).eps if eps is None else eps, centred=False)


@rule("group_norm")
def _group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    """Record a group norm. Torch's decomposition folds the scale into the statistics, so that no norm is fused."""
    grouped = x.unflatten(1, (groups, -1))
    weight, bias = (one if one is None else one.reshape(groups, -1, *[1] * (x.ndim - 2)) for one in (weight, bias))
    return _normalize(grouped, grouped.shape[2:], weight, bias, eps, centred=True).reshape(x.shape)


@rule("convolution _convolution")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *_: Any,
) -> Any:
    if transposed:
        return _transposed_convolution(x, weight, bias, (stride, padding, dilation, output_padding), groups)
    if weight.shape[2:].numel() == groups == max(stride) == 1 and not any(padding):
        return _linear(x.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)
    each = [_for_axes(sizes, x.ndim - 2) for sizes in (stride, padding, dilation)]
    y = record(Conv, x, weight, *each, int(groups))
    return y if bias is None else y + bias.reshape(-1, *[1] * (x.ndim - 2))


def _for_axes(sizes: int | Sequence[int], count: int) -> list[int]:
    given = list(map(int, sizes)) if isinstance(sizes, Sequence) else [sizes]
    return given * (count // len(given))


def _transposed_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, sizes: tuple, groups: int) -> Tensor:
    """Record an ordinary convolution with the kernel reversed, on the input with zeros between its entries."""
    axes = range(2, x.ndim)
    each = [_for_axes(one, len(axes)) for one in sizes]
    for axis, stride, padding, dilation, more in zip(axes, *each, strict=True):
        margin, x = dilation * (weight.shape[axis] - 1) - padding, x.movedim(axis, -1)
        x = functional.pad(x[..., None], (0, stride - 1)).flatten(-2)
        x = functional.pad(x, (margin, margin + more - stride + 1)).movedim(-1, axis)
    kernel = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(axes))
    return _convolution(x, kernel, bias, [1], [0], each[2], False, [0], groups)


def _windows(x: Tensor, count: int, sizes: tuple, filling: float) -> Tensor:
    """Return what pooling over the last `count` axes sees for each output, along one more axis."""
    for axis, size, stride, padding, gap in zip(
        range(x.ndim - count, x.ndim), *(_for_axes(one, count) for one in sizes), strict=True
    ):
        padded = functional.pad(x.movedim(axis, -1), (padding, padding), value=filling).movedim(-1, axis)
        x = padded.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
    return x.flatten(-count)


def _max_pool(
    count: int, x: Tensor, size: Any, stride: Any = (), padding: Any = 0, gap: Any = 1, ceil_mode: bool = False
) -> Any:
    return NotImplemented if ceil_mode else _windows(x, count, (size, stride or size, padding, gap), -math.inf).amax(-1)


def _average_pool(
    count: int,
    x: Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Any:
    if ceil_mode:
        return NotImplemented
    sizes = size, stride or size, padding, 1
    totals = _windows(x, count, sizes, 0).sum(-1)
    if divisor or counts_padding or not any(_for_axes(padding, count)):
        return totals / (divisor or math.prod(_for_axes(size, count)))
    return totals / _windows(torch.ones(x.shape[-count:]), count, sizes, 0).sum(-1)


for _count in (1, 2):
    rule(f"max_pool{_count}d")(partial(_max_pool, _count))
    rule(f"avg_pool{_count}d")(partial(_average_pool, _count))


def _recurrent(
    kind: Any,
    x: Tensor,
    initial: Any,
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    directions, each = 2 if bidirectional else 1, 4 if has_biases else 2
    if isinstance(has_biases, Sequence) or len(parameters) != layers * directions * each:
        return NotImplemented  # A packed sequence, or a projection.
    x = x.transpose(0, 1) if batch_first else x
    lasts: list[Tensor] = []
    cells: list[Tensor] = []
    for layer in range(layers):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            weights = list(parameters[index * each : (index + 1) * each])
            weights += [weights[0].new_zeros(len(weights[0]))] * (4 - each)
            state = [part[index : index + 1] for part in (initial if kind == "lstm" else [initial])]
            flipped = [0] if index % directions else []
            results = record(RecurrentLayer, x.flip(flipped), kind, weights, state)
            y, cell = record(Result, results, 0), record(Result, results, len(state) - 1)
            outputs.append(y.flip(flipped))
            lasts.append(y[-1:])
            cells.append(cell)
        x = torch.cat(outputs, -1)
    result = (x.transpose(0, 1) if batch_first else x, torch.cat(lasts))
    return (*result, torch.cat(cells)) if kind == "lstm" else result


for _kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    rule(_kind)(partial(_recurrent, _kind))
