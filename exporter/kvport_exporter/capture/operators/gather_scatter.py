"""Records operators that take their indices from a tensor: embeddings, gathers, scatters and advanced indexing."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from kvport_exporter.capture.operators.layout import expand, narrow
from kvport_exporter.capture.operators.registry import as_type, axis_of, record, rule
from kvport_exporter.capture.readback.reader import READER
from kvport_exporter.capture.symbolic.sym_numbers import unwrap
from kvport_exporter.capture.symbolic.tensor import TracedTensor, node_of, shape_of
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import (
    AlongAxis,
    Arange,
    Binary,
    Cast,
    Gather,
    GatherND,
    Layout,
    Narrow,
    NonZero,
    Permute,
    Reshape,
    Scatter,
    ScatterND,
    Take,
    is_top_choice,
    scalar_value,
)
from kvport_exporter.ir.sizes import broadcast, product, quotient, unbacked_symbols

Indices = Sequence[Tensor | None]


@rule("embedding")
def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return record(Take, weight, 0, indices.long())


@rule("embedding_bag _embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """Record bags of one size, which is what torch makes of indices with two axes. `mode` is sum, mean or max."""
    bags = offsets.shape[0] - include_last_offset
    size = quotient(node_of(indices).shape[0], unwrap(bags))
    if not isinstance(size, int) or not _is_multiples_of(node_of(offsets), size):
        return NotImplemented
    indices = indices.reshape(bags, size)
    rows = _embedding(weight, indices)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(bags, size, 1)
    if padding_idx is None or padding_idx < 0:
        total = (rows.sum, rows.mean, rows.amax)[mode](1)
    else:
        kept = (indices != padding_idx)[..., None]
        total = torch.where(kept, rows, -math.inf).amax(1) if mode == 2 else torch.where(kept, rows, 0.0).sum(1)
        total = torch.where(kept.any(1), total / kept.sum(1) if mode == 1 else total, 0.0)
    return total, offsets.new_zeros(0), offsets.new_zeros(0), offsets.new_zeros(0)


def _is_multiples_of(offsets: Node, size: int) -> bool:
    """Whether the node is 0, size, 2 · size, …, in the form that the rule for `arange` gives it."""
    match offsets:
        case Cast():
            return _is_multiples_of(offsets.x, size)
        case Binary(kind="add") if scalar_value(offsets.b) == 0:
            return _is_multiples_of(offsets.a, size)
        case Binary(kind="mul") if (step := scalar_value(offsets.b)) and size % step == 0:
            return _is_multiples_of(offsets.a, size // int(step))
    return isinstance(offsets, Arange) and size == 1


@rule("index_select")
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _take(x, axis_of(x, dim), index.long().reshape(-1))


def _take(x: Tensor, axis: int, index: Tensor) -> Tensor:
    place = _one_place(index)
    return record(Take, x, axis, index) if place is None else x.select(axis, place).unsqueeze(axis).clone()


def _one_place(index: Any) -> int | None:
    """Return the value of a constant index of one entry, as in `x[:, [t]]`. That is a slice, which a loop can roll."""
    node = index.node
    while isinstance(node, Layout | Cast):
        node = node.x
    place = scalar_value(node) if index.node.shape == (1,) else None
    return None if place is None else int(place)


@rule("gather")
def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return record(Gather, x, axis_of(x, dim), index.long())


@rule("scatter")
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str | None = None) -> Any:
    if reduce not in (None, "add"):
        return NotImplemented
    values = as_type(source, x.dtype)
    for axis, (size, wanted) in enumerate(zip(node_of(values).shape, node_of(index).shape, strict=False)):
        if size != wanted and not unbacked_symbols(size) and not unbacked_symbols(wanted):
            values = narrow(values, axis, 0, index.shape[axis])
    spread = values if values.ndim else values.expand(index.shape)
    return record(Scatter, x, axis_of(x, dim), index.long(), spread, reduce == "add")


@rule("scatter_add")
def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter(x, dim, index, source, "add")


@rule("scatter_reduce")
def _scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Any:
    return _scatter_add(x, dim, index, source) if reduce == "sum" and include_self else NotImplemented


@rule("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    spread = index.reshape([-1 if axis == axis_of(x, dim) else 1 for axis in range(x.ndim)]).expand(source.shape)
    return _scatter_add(x, dim, spread, source * alpha)


@rule("bincount")
def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    """Record a count of routing choices. With no `minlength`, it ends at the last expert that any token chose."""
    if not (size := max(minlength, _choices(x))):
        return NotImplemented
    amounts = torch.ones_like(x) if weights is None else weights
    counts = _scatter_add(amounts.new_zeros(size), 0, x, amounts)
    return counts if minlength == size else counts[: max(minlength, max(_chosen(x, size), default=0) + 1)]


@rule("_unique2")
def _unique(x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    if return_inverse or return_counts or not (count := _choices(x)):
        return NotImplemented
    return torch.tensor(_chosen(x, count), dtype=x.dtype), x.new_zeros(0), x.new_zeros(0)


def _chosen(x: Tensor, count: int) -> list[int]:
    """Return the experts that any token chose. For each of them this is a data-dependent branch."""
    return [expert for expert in range(count) if READER.get().item((x == expert).any())]  # type: ignore[arg-type]


def _choices(x: Any) -> int:
    """Return how many things there were to choose from, if `x` holds top-k indices, and otherwise 0."""
    node = x.node
    while isinstance(node, Layout | Cast | Narrow | Take | Gather):
        node = node.x
    count = node.x.shape[node.axis] if isinstance(node, AlongAxis) and is_top_choice(node) else 0
    return count if isinstance(count, int) else 0


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Record `one_hot` as a comparison, so that the number of classes may be symbolic."""
    if isinstance(num_classes, int) and num_classes < 0:
        return torch.ops.aten.one_hot(tensor)
    return (tensor[..., None] == torch.arange(num_classes)).long()


def triangle_indices(keep: Any, row: int, col: int, offset: int = 0, dtype: Any = torch.int64, **_: Any) -> Tensor:
    """Record `triu_indices` or `tril_indices`. `keep` is `torch.triu` or `torch.tril`."""
    mask = keep(torch.ones(row, col, dtype=torch.bool), offset)
    places = mask.nonzero() if isinstance(row * col, int) else READER.get().indices_in(mask)
    return places.t().to(dtype)


@rule("index _unsafe_index")
def _index(x: Tensor, indices: Indices) -> Tensor:
    chosen = _by_axis(indices)
    first = min(chosen)
    if len(chosen) == 1:
        return _take(x, first, chosen[first])
    address = _address(chosen)
    found = record(GatherND, x.movedim(list(chosen), list(range(len(chosen)))), address)
    return found.movedim(*_placement(chosen, address.ndim - 1))


@rule("index_put _index_put_impl")
def _index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Any:
    values = as_type(values, x.dtype)
    *skipped, mask = _as_mask(x, indices) or indices
    is_number = product(node_of(values).shape) == 1
    if mask is not None and mask.dtype == torch.bool and all(one is None for one in skipped) and is_number:
        spread = mask.reshape(mask.shape + (1,) * (x.ndim - len(skipped) - mask.ndim))
        return torch.where(spread, x + values.reshape(()) if accumulate else values.reshape(()), x)
    chosen = _by_axis(indices)
    axes, front = list(chosen), list(range(len(chosen)))
    if len(axes) == 1 and not accumulate and (place := _one_place(chosen[axes[0]])) is not None:
        written = x.clone()
        written.select(axes[0], place).unsqueeze(axes[0]).copy_(values)
        return written
    target, address = x.movedim(axes, front), _address(chosen)
    source, destination = _placement(chosen, address.ndim - 1)
    values = values.expand(record(GatherND, target, address).movedim(source, destination).shape).movedim(
        destination, source
    )
    if not accumulate:
        return record(ScatterND, target, address, values).movedim(front, axes)
    # ONNX Runtime's ScatterND shares out repeated indices among threads, and its ScatterElements does not.
    flat = sum(
        address[..., axis] % target.shape[axis] * math.prod(target.shape[axis + 1 : len(axes)]) for axis in front
    )
    rows = target.flatten(0, len(axes) - 1)
    added = _index_add(rows, 0, flat.reshape(-1), values.reshape(-1, *rows.shape[1:]))  # type: ignore[union-attr]
    return added.reshape(target.shape).movedim(front, axes)


def _as_mask(x: Tensor, indices: Indices) -> Indices | None:
    """Return the indices as a mask, if they are all the entries that one marks, as those of `triu_indices` are."""
    skipped = list(takewhile(lambda index: index is None, indices))
    columns = [index is not None and _column_of(node_of(index)) for index in indices[len(skipped) :]]
    places = columns[0] and columns[0][0]
    if not places or places.data_dependent or columns != [(places, axis) for axis in range(places.x.rank)]:
        return None
    fits = places.x.shape == node_of(x).shape[len(skipped) : len(indices)]
    return [*skipped, TracedTensor(places.x).bool()] if fits else None


def _column_of(index: Node) -> tuple[NonZero, int] | None:
    match index:
        case Reshape(x=Narrow(x=NonZero() as places, axis=1) | Narrow(x=Permute(x=NonZero() as places), axis=0) as cut):
            return (places, cut.start) if cut.shape[cut.axis] == 1 else None
    return None


def _by_axis(indices: Indices) -> dict[int, Tensor]:
    """Return integer indices for each indexed axis. A mask counts for as many axes as it has."""
    columns: list[Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        columns.extend(index.nonzero().unbind(1) if index is not None and is_mask else [index])
    return {axis: index.long() for axis, index in enumerate(columns) if index is not None}


def _address(chosen: dict[int, Tensor]) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*chosen.values()), -1)


def _placement(chosen: dict[int, Tensor], rank: int) -> tuple[list[int], list[int]]:
    """Return the move that puts the index's axes where the indexed ones stood if those were adjacent, or else first."""
    first = min(chosen) if max(chosen) - min(chosen) < len(chosen) else 0
    return list(range(rank)), list(range(first, first + rank))


@rule("as_strided")
def _as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """Record `as_strided` as a gather from a contiguous tensor. If the first axis is kept, sequences stay apart."""
    kept = int(x.ndim > 1 and len(size) > 1 and shape_of([size[0], stride[0]]) == shape_of([x.shape[0], x.stride(0)]))
    places: Tensor = as_type(storage_offset or 0, torch.int64)
    for count, step in zip(size[kept:], stride[kept:], strict=True):
        places = places[..., None] + torch.arange(count) * step
    return record(Take, x.flatten(kept), kept, places)


@rule("median")
def _median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(x.flatten(), 0)[0]
    middle = (x.shape[dim] - 1) // 2
    return tuple(one.narrow(dim, middle, 1) if keepdim else one.select(dim, middle) for one in x.sort(dim))


@rule("broadcast_tensors")
def _broadcast_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    shape = broadcast(*(node_of(x).shape for x in tensors))
    return [expand(x, shape) for x in tensors]
