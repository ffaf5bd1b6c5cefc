"""Works with compact tensors, which have size 1 along each axis on which nothing changes.

So channels cost the analysis nothing.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def compact(x: Tensor) -> Tensor:
    """Cut a tensor to size 1 along each axis on which it is constant."""
    for axis, size in enumerate(x.shape):
        if size > 1:
            first = x.narrow(axis, 0, 1)
            if not x.stride(axis) or (torch.equal(first, x.narrow(axis, size - 1, 1)) and bool((x == first).all())):
                x = first
    return x


def with_rank(x: Tensor, rank: int) -> Tensor:
    """Add leading axes of size 1, up to this rank."""
    return x.reshape((1,) * (rank - x.ndim) + x.shape)


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """Lay a vector along one axis of a tensor of this rank."""
    return values.reshape([-1 if place == axis else 1 for place in range(rank)])


def spread(x: Tensor, axis: int, size: int) -> Tensor:
    """Expand a compact tensor to its full size along one axis."""
    return x.expand(*x.shape[:axis], size, *x.shape[axis + 1 :])


def aligned(parts: Sequence[Tensor], axis: int) -> list[Tensor]:
    """Broadcast the tensors against each other along all axes but one."""
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    return [part.expand(*shape[:axis], -1, *shape[axis + 1 :]) for part in parts]


def reshaped(x: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """Reshape a compact tensor that stands for the shape `before`. Only the runs of axes on which it changes are
    expanded.
    """
    ends = sorted({math.prod(before[:axis]) for axis in range(len(before) + 1)})
    ends = [end for end in ends if end in {math.prod(after[:axis]) for axis in range(len(after) + 1)}]

    def runs(shape: Sequence[int]) -> list[int]:
        return [sum(end < math.prod(shape[: axis + 1]) for end in ends) for axis in range(len(shape))]

    changing = {run for run, size in zip(runs(before), x.shape, strict=True) if size > 1}
    source, target = (
        [size if run in changing else 1 for run, size in zip(runs(shape), shape, strict=True)]
        for shape in (before, after)
    )
    return x.expand(source).reshape(target)
