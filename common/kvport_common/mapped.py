"""Keeps weights in memory-mapped files, which the system pages in and out, so a model may be larger than memory."""

import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

LARGE_MODEL = 200_000_000
"""From this many weights on, a 16-bit checkpoint is not converted to float32 as a whole."""
LARGE_TENSOR = 1 << 18
"""A tensor with fewer elements stays in memory."""
_ELEMENTS_AT_ONCE = 1 << 20  # A widened piece is still in the processor's cache when it is multiplied.
_MANY_ROWS = 128  # From here on, reading the rows again for each piece costs more, so pieces are four times as large.
_SCRATCH: ContextVar[Path | None] = ContextVar("scratch", default=None)

aten = torch.ops.aten
_JOINS = (aten.cat, aten.stack)
_MOVES = (*_JOINS, aten.index, aten.index_select)


@contextmanager
def scratch_in(folder: Path) -> Iterator[None]:
    """Make `on_disk` keep its tensors in `folder`. The system's own temporary folder is often held in memory."""
    token = _SCRATCH.set(folder)
    try:
        yield
    finally:
        _SCRATCH.reset(token)


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Make a temporary folder for large files, beside the tensors of `on_disk`."""
    return tempfile.TemporaryDirectory(dir=_SCRATCH.get(), ignore_cleanup_errors=True)


def on_disk(tensor: Tensor) -> Tensor:
    """Return a large tensor's values mapped from a file that lasts as long as they do. Needs `scratch_in`."""
    folder = _SCRATCH.get()
    if folder is None or tensor.numel() < LARGE_TENSOR:
        return tensor
    if isinstance(tensor, Widened):
        return Widened.of(on_disk(tensor.stored))
    data = tensor.detach().contiguous().view(torch.uint8).numpy().data
    if os.name == "nt":  # A mapped file cannot be deleted there, but this one deletes itself with its last mapping.
        with tempfile.TemporaryFile(dir=folder) as stream:
            stream.write(data)
            stream.flush()
            mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
        return torch.frombuffer(mapping, dtype=tensor.dtype).view(tensor.shape)
    with tempfile.NamedTemporaryFile(dir=folder) as stream:  # Unlike mmap, torch keeps no descriptor for each mapping.
        stream.write(data)
        stream.flush()
        return torch.from_file(stream.name, False, tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


def widened_on_use(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Wrap a large model's large 16-bit tensors as `Widened`, and leave the others as they are."""
    large = is_large(weights.values())
    return {name: Widened.of(tensor) if large and _is_narrow(tensor) else tensor for name, tensor in weights.items()}


def is_large(tensors: Iterable[Tensor]) -> bool:
    """Return whether the tensors together make a large model."""
    return sum(tensor.numel() for tensor in tensors) >= LARGE_MODEL


def copy_on_disk(tensor: Tensor) -> Tensor:
    """Return a float32 copy that is independent of any file that the tensor came from."""
    if _is_narrow(tensor):
        return Widened.of(on_disk(tensor.clone()))
    return on_disk(tensor.to(torch.float32, copy=True).contiguous())


def move_to_disk(module: torch.nn.Module) -> None:
    """Move a large module's parameters to mapped files, for code that has made them in memory."""
    for parameter in module.parameters() if is_large(module.parameters()) else ():
        parameter.data = on_disk(parameter.data)


def replace_parameters(module: torch.nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Replace each of a module's parameters with what `change` makes of it. Tied parameters stay tied."""
    made: dict[int, tuple[Tensor, torch.nn.Parameter]] = {}  # The old one is kept, so that no id is used twice.
    for owner in module.modules():
        for name, old in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            if id(old) not in made:
                new = change(old)
                made[id(old)] = old, old if new is old else torch.nn.Parameter(new, requires_grad=False)
            setattr(owner, name, made[id(old)][1])


def plain(tensor: Tensor) -> Tensor:
    """Return a `Widened` tensor as an ordinary float32 one on disk, for code that assigns to a weight's `data`."""
    return on_disk(tensor.stored.to(torch.float32, copy=True)) if isinstance(tensor, Widened) else tensor


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16) and tensor.numel() >= LARGE_TENSOR


@dataclass
class _Storage:
    """What a tensor shares with its views. A write replaces the values with a float32 copy."""

    values: Tensor


class Widened(Tensor):
    """A float32 tensor that keeps its values in the 16 bits in which they were stored, and widens them for each use.

    Views of it, and operators that only move its values, give another such tensor.
    """

    _storage: _Storage
    _offset: int

    @staticmethod
    def __new__(cls, storage: _Storage, view: Tensor) -> "Widened":
        with torch.inference_mode(False):
            tensor = Tensor._make_wrapper_subclass(
                cls, view.shape, view.stride(), dtype=torch.float32, device=view.device
            )
        tensor._storage, tensor._offset = storage, int(view.storage_offset() - storage.values.storage_offset())
        return tensor

    @classmethod
    def of(cls, stored: Tensor) -> "Widened":
        """Wrap a 16-bit tensor."""
        stored = stored.contiguous()
        return cls(_Storage(stored), stored)

    @property
    def stored(self) -> Tensor:
        """The values in the type in which they are kept."""
        values = self._storage.values
        return values.as_strided(self.shape, self.stride(), values.storage_offset() + self._offset)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Widened({self.stored!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Share the stored values until one of the two is written to."""
        twin = Widened.of(self.stored if self.stored.dtype != torch.float32 else on_disk(self.stored.clone()))
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def data_ptr(self) -> int:
        return self.stored.data_ptr()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.stored.float().numpy()

    def tolist(self) -> Any:
        return self.stored.tolist()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, operator = kwargs or {}, func.overloadpacket
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func._schema.is_mutable:
            target = kwargs.get("out", args[0])
            if isinstance(target, Widened):
                target._storage.values = target._storage.values.float()
        elif func.is_view and func is not aten.view.dtype:
            views = func(args[0].stored, *args[1:], **kwargs)
            storage = args[0]._storage
            return cls(storage, views) if isinstance(views, Tensor) else [cls(storage, view) for view in views]
        elif operator is aten.embedding:
            return func(args[0].stored, *args[1:], **kwargs).float()
        elif operator in _MOVES and _all_widened(args[0]):
            moved = func(_stored(args[0]), *args[1:], **kwargs)
            if moved.numel() < LARGE_TENSOR:
                return moved.float()
            return cls.of(on_disk(moved) if operator in _JOINS else moved)
        elif func in (aten.mm.default, aten.addmm.default) and isinstance(args[-1], Widened) and not kwargs:
            product = _product(_wide(args[-2]), args[-1].stored)
            return product if func is aten.mm.default else product.add_(args[0])
        return func(*_wide(args), **{name: _wide(value) for name, value in kwargs.items()})


def _all_widened(tensors: Any) -> bool:
    return all(isinstance(one, Widened) for one in (tensors if isinstance(tensors, list | tuple) else [tensors]))


def _stored(tensors: Any) -> Any:
    return tensors.stored if isinstance(tensors, Widened) else [one.stored for one in tensors]


def _wide(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_wide(part) for part in value]
    return value.stored.float() if isinstance(value, Widened) else value


def _product(x: Tensor, matrix: Tensor) -> Tensor:
    """Compute x @ matrix a few columns at a time, so that the whole matrix never exists in float32.

    With a linear layer's weight, oneDNN is up to four times as fast as `mm` on AMD's processors.
    """
    result = x.new_empty(len(x), matrix.shape[1])
    count = max(_ELEMENTS_AT_ONCE // len(matrix), 1) * (4 if len(x) >= _MANY_ROWS else 1)
    buffer = torch.empty_like(matrix[:, :count], dtype=torch.float32)
    if torch.backends.mkldnn.is_available() and buffer.T.is_contiguous() and len(x):
        x = x.to_mkldnn()
    for columns, part in zip(matrix.split(count, 1), result.split(count, 1), strict=True):
        part.copy_(functional.linear(x, buffer[:, : columns.shape[1]].copy_(columns).T).to_dense())
    return result
