"""Records `x[...]` and `x[...] = y`. Torch's own indexing skips work by the concrete sizes, so it cannot be traced."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvport_exporter.capture.operators.layout import narrow, select, unsqueeze
from kvport_exporter.capture.operators.registry import RULES, as_type, is_dependent
from kvport_exporter.ir.node import leaves

_MAX_AXES = 32


def get_item(x: Tensor, index: Any) -> Tensor:
    """Record `x[index]`."""
    view, tensors = _basic(x, index)
    if tensors:
        return RULES["index"](view, tensors)
    return torch.ops.aten.alias(x) if view is x else view


def set_item(x: Tensor, index: Any, value: Any) -> None:
    """Record `x[index] = value`."""
    view, tensors = _basic(x, index)
    value = as_type(torch.as_tensor(value).clone() if isinstance(value, list | np.ndarray) else value, x.dtype)
    if tensors:
        torch.ops.aten.index_put_(view, tensors, value)
    else:
        view.copy_(value.reshape(value.shape[max(value.ndim - view.ndim, 0) :]))


def _basic(x: Tensor, index: Any) -> tuple[Tensor, list[Any]]:
    """Apply the integers and slices of an index. Return that view, and the tensor, if any, that indexes each axis."""
    is_several = isinstance(index, list) and len(index) < _MAX_AXES and any(map(_is_subscript, index))
    parts = [_normal(part) for part in (index if isinstance(index, tuple) or is_several else [index])]
    used = sum(map(_axes_used, parts))
    if used > x.ndim:
        raise IndexError(f"too many indices for a tensor of {x.ndim} axes")
    axis, skipped = 0, x.ndim - used
    tensors: list[Any] = []
    for part in parts:
        if _is_one_index(part):
            x = select(x, axis, part)
        elif isinstance(part, Tensor):
            tensors.append(part)
            axis += _axes_used(part)
        else:
            if isinstance(part, slice) and any(one is not None for one in (part.start, part.stop, part.step)):
                x = narrow(x, axis, part.start, part.stop, 1 if part.step is None else int(part.step))
            elif part is None or isinstance(part, bool):
                x = narrow(unsqueeze(x, axis), axis, 0, 0 if part is False else 1)
            tensors += [None] * (skipped if part is ... else 1)
            axis += skipped if part is ... else 1
    while tensors and tensors[-1] is None:
        tensors.pop()
    return x, tensors


def _is_subscript(part: Any) -> bool:
    """Return whether this item makes torch read a list as a tuple, as in `x[[rows, columns]]`."""
    return part is None or part is ... or isinstance(part, slice | Tensor | list | tuple | range | np.ndarray)


def _is_one_index(part: Any) -> bool:
    if isinstance(part, Tensor):
        return not part.ndim and part.dtype not in (torch.bool, torch.uint8)
    return isinstance(part, int | torch.SymInt) and not isinstance(part, bool)


def _normal(part: Any) -> Any:
    if isinstance(part, slice):
        return slice(*(_number(bound) for bound in (part.start, part.stop, part.step)))
    if isinstance(part, list | tuple | range | np.ndarray):
        return _as_tensor(part)
    is_number = isinstance(part, Tensor) and not part.ndim and part.dtype != torch.bool and not is_dependent(part)
    return _number(part) if is_number or isinstance(part, np.integer) else part


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor | np.integer) else value


def _as_tensor(values: Any) -> Tensor:
    if any(isinstance(leaf, torch.SymInt | Tensor) for leaf in leaves(values)):
        return torch.stack([_as_tensor(x) if isinstance(x, list | tuple) else as_type(x, torch.int64) for x in values])
    found = torch.as_tensor(values)
    return (found if found.dtype == torch.bool else found.long()).clone()


def _axes_used(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.ndim
    return 0 if part is None or part is ... or isinstance(part, bool) else 1
