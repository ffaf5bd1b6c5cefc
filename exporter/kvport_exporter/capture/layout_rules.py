"""Rules for operators that make, move or select elements."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from kvport_exporter.capture.rules import as_type, axis_of, rule
from kvport_exporter.capture.tensor import Traced, record
from kvport_exporter.ir import ops


@rule("view reshape _unsafe_view")
def reshape(x: Tensor, shape: Sequence[int]) -> Any:
    if isinstance(shape, torch.dtype):
        return NotImplemented
    rest = x.numel() // max(math.prod(size for size in shape if size != -1), 1)
    sizes = tuple(rest if size == -1 else size for size in shape)
    if math.prod(sizes) != x.numel():
        raise RuntimeError(f"shape {list(shape)} is invalid for input of size {x.numel()}")
    return record(ops.reshape, x, sizes, shape=sizes)


@rule("alias detach lift_fresh contiguous resolve_conj resolve_neg")
def _same(x: Tensor, **_: Any) -> Tensor:
    return x


@rule("clone lift_fresh_copy")
def _clone(x: Traced, **_: Any) -> Tensor:
    return Traced(x.node)


@rule("_to_copy")
def _to_copy(x: Traced, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return as_type(Traced(x.node), dtype or x.dtype)


@rule("copy fill")
def _copy(x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    return as_type(source, x.dtype).expand(x.shape).clone()


@rule("unsqueeze")
def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    axis = dim % (x.ndim + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@rule("squeeze")
def _squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    chosen = range(x.ndim) if dim is None else [axis_of(x, one) for one in ([dim] if isinstance(dim, int) else dim)]
    return reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in chosen])


@rule("permute")
def _permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    order = tuple(axis_of(x, dim) for dim in dims)
    return record(ops.permute, x, order, shape=tuple(x.shape[axis] for axis in order))


@rule("transpose t")
def _transpose(x: Tensor, dim0: int = 0, dim1: int = -1) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(x, order)


@rule("expand")
def _expand(x: Tensor, size: Sequence[int], implicit: bool = False) -> Tensor:
    shape = tuple(x.shape[axis - len(size)] if one == -1 else one for axis, one in enumerate(size))
    return record(ops.expand, x, shape)


@rule("repeat")
def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.ndim) + x.shape, strict=True))
    spread = x.reshape([one for _, size in pairs for one in (1, size)]).expand([one for pair in pairs for one in pair])
    return spread.reshape([times * size for times, size in pairs]).clone()


@rule("slice")
def narrow(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    axis = axis_of(x, dim)
    first, stop, _ = slice(start, end, step).indices(x.shape[axis])
    shape = (*x.shape[:axis], len(range(first, stop, step)), *x.shape[axis + 1 :])
    return record(ops.narrow, x, axis, first, max(stop, first), step, shape=shape)


@rule("select")
def _select(x: Tensor, dim: int, index: int) -> Tensor:
    first = range(x.shape[dim])[index]
    return narrow(x, dim, first, first + 1).squeeze(dim)


@rule("split split_with_sizes unsafe_split")
def _split(x: Tensor, sizes: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    if isinstance(sizes, int):
        sizes = [sizes] * math.ceil(x.shape[dim] / sizes)
    return [narrow(x, dim, sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]


@rule("unbind")
def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [_select(x, dim, index) for index in range(x.shape[dim])]


@rule("cat")
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    parts = [as_type(tensor, dtype) for tensor in tensors if tensor.shape != (0,)] or [tensors[0]]
    return record(ops.concat, parts, axis_of(parts[0], dim))


@rule("stack")
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@rule("constant_pad_nd")
def _pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    for index, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = x.ndim - 1 - index
        left, right = (x.new_full((*x.shape[:axis], max(n, 0), *x.shape[axis + 1 :]), value) for n in (before, after))
        x = _cat([left, narrow(x, axis, max(-before, 0), x.shape[axis] + min(after, 0)), right], axis)
    return x


@rule("flip")
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = x.index_select(dim, x.shape[dim] - 1 - torch.arange(x.shape[dim]))
    return x


@rule("unfold")
def _unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    axis = axis_of(x, dimension)
    starts = torch.arange((x.shape[axis] - size) // step + 1) * step
    return record(ops.take, x, axis, starts[:, None] + torch.arange(size)).movedim(axis + 1, -1)


@rule("full")
def _full(size: Sequence[int], value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    default = {bool: torch.bool, int: torch.int64}.get(type(value), torch.float32)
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
def _arange(*bounds: float, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    start, end, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    steps: Tensor = record(ops.arange, max(math.ceil((end - start) / step), 0))
    whole = all(isinstance(bound, int) for bound in bounds)
    return as_type(
        (steps if whole else steps.double()) * step + start, dtype or (torch.int64 if whole else torch.float32)
    )


def _above_diagonal(x: Tensor) -> Tensor:
    return torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None]


rule("tril")(lambda x, diagonal=0: torch.where(_above_diagonal(x) <= diagonal, x, as_type(0, x.dtype)))
rule("triu")(lambda x, diagonal=0: torch.where(_above_diagonal(x) >= diagonal, x, as_type(0, x.dtype)))


@rule("eye")
def _eye(rows: int, columns: int | None = None, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return as_type(torch.arange(rows)[:, None] == torch.arange(columns or rows), dtype or torch.float32)
