"""Records operators that create tensors, or reshape, slice and join them."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import sympy
import torch
from torch import Tensor

from kvport_exporter.capture.operators.registry import as_type, axis_of, record, rule
from kvport_exporter.capture.readback.reader import READER
from kvport_exporter.capture.symbolic.aliasing import view_or_copy
from kvport_exporter.capture.symbolic.frames import source_line
from kvport_exporter.capture.symbolic.guards import GUARDS, refusal
from kvport_exporter.capture.symbolic.sym_numbers import unwrap, wrap
from kvport_exporter.capture.symbolic.tensor import TracedTensor, holds, node_of, shape_of
from kvport_exporter.ir.ops import Arange, Concat, Expand, Narrow, Permute, Reshape, Take
from kvport_exporter.ir.sizes import (
    BATCH,
    LENGTH,
    Size,
    canonical,
    product,
    quotient,
    resolve,
    symbols,
    unbacked_symbols,
)

_NO_END = 1 << 62


@rule("view reshape _unsafe_view")
def reshape(x: Any, sizes: Any) -> Any:
    """Record a reshape, as a view of `x`."""
    if isinstance(sizes, torch.dtype):
        return NotImplemented
    shape, total = shape_of(sizes), product(x.node.shape)
    if -1 in shape:
        rest = _left_over(total, product(tuple(size for size in shape if size != -1)) or 1)
        shape = tuple(rest if size == -1 else size for size in shape)
    difference = canonical(product(shape) - total)
    if not unbacked_symbols(difference) and resolve(difference, {**GUARDS.get().sizes, BATCH: 2}):
        raise RuntimeError(f"shape {list(shape)} is invalid for input of shape {list(x.node.shape)}")
    return TracedTensor(Reshape(x.node, shape), x)


def _left_over(total: Size, part: Size) -> Size:
    """Return the size that -1 stands for in a reshape.

    Sizes that a loop made are concrete, so a formula may divide them only at the length of this run.
    """
    rest = quotient(total, part)
    if isinstance(part, int) or canonical(rest * part) == total or unbacked_symbols(part) or not GUARDS.get().escapes:
        return rest
    length = {symbol: size for symbol, size in GUARDS.get().sizes.items() if symbol != BATCH}
    return quotient(resolve(total, length), resolve(part, length))


@rule("lift_fresh resolve_conj resolve_neg")
def _same(x: Tensor) -> Tensor:
    return x


@rule("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(x: Tensor, p: float, train: bool) -> Any:
    return NotImplemented if train and p else x


@rule("alias detach")
def _alias(x: TracedTensor) -> Tensor:
    return TracedTensor(x.memory)


@rule("contiguous")
def contiguous(x: TracedTensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    """Record `contiguous`, which gives a view or a copy by the strides of the real tensor."""
    return view_or_copy(x, x.node, lambda real: real.is_contiguous(memory_format=memory_format))


@rule("clone lift_fresh_copy")
def _clone(x: TracedTensor, **_: Any) -> Tensor:
    return TracedTensor(x.node)


@rule("_to_copy")
def _to_copy(x: TracedTensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return as_type(TracedTensor(x.node), dtype or x.dtype)


@rule("copy fill")
def _copy(x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    return as_type(source, x.dtype).expand(x.shape).clone()


@rule("unsqueeze")
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    """Record a new axis of size 1."""
    axis = dim % (x.ndim + 1)
    return reshape(x, (*node_of(x).shape[:axis], 1, *node_of(x).shape[axis:]))


@rule("squeeze")
def _squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    chosen = range(x.ndim) if dim is None else [axis_of(x, one) for one in ([dim] if isinstance(dim, int) else dim)]
    return reshape(x, [size for axis, size in enumerate(node_of(x).shape) if axis not in chosen or not _is_one(size)])


def _is_one(size: Size) -> bool:
    """Return whether `squeeze` drops an axis of this size. It never drops the batch or a data-dependent size."""
    return symbols(size) <= {LENGTH} and resolve(size, GUARDS.get().sizes) == 1 and holds("eq", size, 1)


@rule("permute")
def _permute(x: Any, dims: Sequence[int]) -> Tensor:
    return TracedTensor(Permute(x.node, tuple(axis_of(x, dim) for dim in dims)), x)


@rule("transpose t")
def _transpose(x: Tensor, dim0: int = 0, dim1: int = -1) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(x, order)


@rule("expand")
def expand(x: Any, sizes: Sequence[Size], implicit: bool = False) -> Tensor:
    """Record a broadcast to these sizes, where -1 keeps an axis as it is."""
    own = (1,) * (len(sizes) - x.ndim) + x.node.shape
    shape = tuple(size if old == 1 and size != -1 else old for size, old in zip(shape_of(sizes), own, strict=True))
    source = READER.get().sized(x.node, shape)
    return TracedTensor(Expand(source, shape), x if source is x.node else None)


@rule("repeat")
def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    """Record `repeat`. Tables are not decomposed, so without this rule a repeated mask would be opaque."""
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.ndim) + x.shape, strict=True))
    spread = x.reshape([one for _, size in pairs for one in (1, size)]).expand([one for pair in pairs for one in pair])
    return spread.reshape([times * size for times, size in pairs]).clone()


@rule("slice")
def narrow(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    """Record the slice `start:end:step` along one axis, with Python's rules for negative and excess bounds."""
    axis = axis_of(x, dim)
    size, first, stop = x.node.shape[axis], unwrap(start) or 0, unwrap(end)
    if stop is None or (isinstance(stop, int) and stop >= _NO_END):
        stop = size
    if (first, stop, step) == (0, size, 1):
        return x
    if any(map(unbacked_symbols, (size, first, stop))):
        if step != 1:
            raise refusal(f"{source_line()} takes a slice with a step, whose size depends on the tokens")
        return TracedTensor(READER.get().between(x.node, axis, first, stop), x)
    first, stop = _within(first, size), _within(stop, size)
    return TracedTensor(Narrow(x.node, axis, first, first if holds("lt", stop, first) else stop, int(step)), x)


def _within(bound: Size, size: Size) -> Size:
    if holds("lt", bound, 0):
        return 0 if holds("lt", bound + size, 0) else canonical(bound + size)
    return size if holds("gt", bound, size) else bound


@rule("narrow")
def _narrow(x: Tensor, dim: int, start: Any, length: int) -> Tensor:
    start = start.item() if isinstance(start, Tensor) else start
    start = start + x.shape[dim] if isinstance(start, int) and start < 0 else start
    return narrow(x, dim, start, start + length)


@rule("select")
def select(x: Any, dim: int, index: Any) -> Tensor:
    """Record the choice of one entry along an axis. The index may be a data-dependent scalar tensor."""
    axis, first = axis_of(x, dim), unwrap(index)
    size = x.node.shape[axis]
    if isinstance(index, Tensor) or unbacked_symbols(first) or unbacked_symbols(size):
        return TracedTensor(Take(x.node, axis, as_type(index, torch.int64).node), x)
    if not -(limit := resolve(size, GUARDS.get().sizes)) <= resolve(first, GUARDS.get().sizes) < limit:
        raise IndexError(f"index {index} is out of bounds for an axis of size {limit}")
    first = canonical(first + size) if holds("lt", first, 0) else first
    return _squeeze(TracedTensor(Narrow(x.node, axis, first, canonical(first + 1)), x), axis)


@rule("split split_with_sizes unsafe_split")
def _split(x: Any, sizes: Any, dim: int = 0) -> list[Tensor]:
    if not isinstance(sizes, Sequence):
        count = int(-(-x.shape[dim] // sizes))
        sizes = [*[sizes] * (count - 1), 1 if sizes == 1 else x.shape[dim] - sizes * (count - 1)]
    axis, bounds = axis_of(x, dim), list(map(canonical, accumulate(shape_of(sizes), initial=0)))
    if any(map(unbacked_symbols, [*bounds, x.node.shape[axis]])):
        return [narrow(x, dim, start, stop) for start, stop in pairwise(bounds)]
    return [TracedTensor(Narrow(x.node, axis, start, stop), x) for start, stop in pairwise(bounds)]


@rule("chunk")
def _chunk(x: Any, count: int, dim: int = 0) -> Any:
    """Record `chunk` into single positions, whose count was the length and arrives as a concrete number."""
    guards = GUARDS.get()
    is_length = guards.escapes and resolve(x.node.shape[dim], guards.sizes) == count
    return _split(x, 1, dim) if is_length else NotImplemented


@rule("unbind")
def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [select(x, dim, index) for index in range(x.shape[dim])]


@rule("cat")
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    parts = [as_type(tensor, dtype) for tensor in tensors if node_of(tensor).shape != (0,)] or [
        as_type(tensors[0], dtype)
    ]
    return record(Concat, parts, axis_of(parts[0], dim))


@rule("stack")
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _cat([unsqueeze(tensor, dim) for tensor in tensors], dim)


@rule("constant_pad_nd")
def _pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    for index, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = x.ndim - 1 - index
        left, right = ((*x.shape[:axis], n if n >= 0 else 0, *x.shape[axis + 1 :]) for n in (before, after))
        x = _cat([x.new_full(left, value), x, x.new_full(right, value)], axis)
        x = narrow(x, axis, 0 if before >= 0 else -before, x.shape[axis] + (0 if after >= 0 else after))
    return x


@rule("roll")
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    for shift, dim in zip(shifts, dims, strict=False):
        x = x.index_select(dim, (torch.arange(x.shape[dim]) - shift) % x.shape[dim])
    return x if dims else NotImplemented


@rule("flip")
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = x.index_select(dim, x.shape[dim] - 1 - torch.arange(x.shape[dim]))
    return x


@rule("unfold")
def _unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    axis = axis_of(x, dimension)
    starts = torch.arange((x.shape[axis] - size) // step + 1) * step
    return record(Take, x, axis, starts[:, None] + torch.arange(size)).movedim(axis + 1, -1)


@rule("full")
def _full(size: Sequence[int], value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    whole = isinstance(value, int | torch.SymInt)
    default = torch.bool if isinstance(value, bool) else torch.int64 if whole else torch.float32
    return as_type(value, dtype or default).expand(size).clone()


@rule("scalar_tensor")
def _scalar(value: float, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return as_type(value, dtype or torch.float32)


@rule("full_like")
def _full_like(x: Tensor, value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _full(x.shape, value, dtype or x.dtype)


@rule("new_full")
def _new_full(x: Tensor, size: Sequence[int], value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _full(size, value, dtype or x.dtype)


for _name, _value in {"zeros": 0.0, "empty": 0.0, "ones": 1.0}.items():
    rule(_name)(lambda size, value=_value, **options: _full(size, value, **options))
    rule(f"{_name}_like")(lambda x, value=_value, **options: _full_like(x, value, **options))
    rule(f"new_{_name}")(lambda x, size, value=_value, **options: _new_full(x, size, value, **options))
rule("zero")(lambda x: _full_like(x, 0))


@rule("arange")
def _arange(*bounds: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    start, end, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    whole = all(isinstance(bound, int | torch.SymInt) for bound in bounds)
    first, last, gap = (_whole_if_possible(unwrap(bound)) for bound in (start, end, step))
    if all(sympy.sympify(bound).is_integer for bound in (first, last, gap)):
        count = wrap(canonical(-quotient(first - last, gap)), GUARDS.get())
    else:
        count = math.ceil((end - start) / step)
    if unbacked_symbols(unwrap(count)):
        steps = torch.ones(count, dtype=torch.int64).cumsum(0) - 1
    else:
        steps = record(Arange, count if count >= 0 else 0)
    return as_type(
        (steps if whole else steps.double()) * step + start, dtype or (torch.int64 if whole else torch.float32)
    )


def _whole_if_possible(bound: Size) -> Size:
    """Spell -1.0 as -1, and T - 1.0 as T - 1, so that the size of a range is seen to be the length."""
    number = sympy.sympify(bound)
    return canonical(
        number.xreplace({x: sympy.Integer(int(x)) for x in number.atoms(sympy.Float) if float(x).is_integer()})
    )


def _above_diagonal(x: Tensor) -> Tensor:
    return torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None]


rule("tril")(lambda x, diagonal=0: torch.where(_above_diagonal(x) <= diagonal, x, as_type(0, x.dtype)))
rule("triu")(lambda x, diagonal=0: torch.where(_above_diagonal(x) >= diagonal, x, as_type(0, x.dtype)))


@rule("fill_diagonal")
def _fill_diagonal(x: Tensor, value: float, wrap: bool = False) -> Any:
    return (
        torch.where(_above_diagonal(x) == 0, as_type(value, x.dtype), x) if x.ndim == 2 and not wrap else NotImplemented
    )


@rule("diagonal")
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """Record `diagonal` as entries of the flattened matrix, so that a write to it is modelled."""
    matrix = x.movedim((dim1, dim2), (-2, -1))
    matrix = narrow(matrix, -1, offset) if offset >= 0 else narrow(matrix, -2, -offset)
    count = min(matrix.shape[-2:])
    flat = reshape(narrow(narrow(matrix, -1, 0, count), -2, 0, count), (*matrix.shape[:-2], count * count))
    return TracedTensor(Take(flat.node, flat.ndim - 1, node_of(torch.arange(count) * (count + 1))), flat)


@rule("eye")
def _eye(rows: int, columns: int | None = None, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return as_type(
        torch.arange(rows)[:, None] == torch.arange(rows if columns is None else columns), dtype or torch.float32
    )
