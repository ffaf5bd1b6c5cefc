"""Turns the record of a pickle into tensors and plain values."""

import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvport_models.checkpoints.unpickler import Pickled, check_extent

_DTYPES = {f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


class Record(dict[str, Any]):
    """The fields of an object, to be read by key or as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"there is no setting {name!r}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class Opaque(str):
    """The name of something that only running its code could restore."""


def _tensor(storage: Tensor, offset: int, size: Any, stride: Any, *rest: Any) -> Tensor:
    for extra in rest:
        storage = storage.view(extra) if isinstance(extra, torch.dtype) else storage
    tensor = storage.as_strided(size, stride, offset)
    flags = rest[-1] if rest and isinstance(rest[-1], dict) else {}
    tensor = tensor.conj() if flags.get("conj") else tensor
    return torch._neg_view(tensor) if flags.get("neg") else tensor


def _numpy_dtype(args: Any, state: Any) -> Any:
    return np.dtype(state[1] + args[0]) if re.fullmatch(r"[biuf]\d{1,2}|U\d{1,4}", args[0]) else Opaque("numpy.dtype")


def _numpy_values(dtype: Any, data: Any, shape: Any = (), order: Any = "C") -> Any:
    if not isinstance(dtype, np.dtype) or not 0 < len(data) <= 1 << 16:
        return Opaque("numpy.ndarray")
    return np.frombuffer(data, dtype).reshape(shape, order=order).tolist()


_RESTORERS: dict[str, Callable[[Any, Any], Any]] = {
    r"torch\._utils\._rebuild_tensor(_v2|_v3)?": lambda args, _: _tensor(*args),
    r"torch\._utils\._rebuild_(parameter\w*|device_tensor_from_cpu_tensor)": lambda args, _: args[0],
    r"torch\._tensor\._rebuild_from_type_v2": lambda args, _: _restore(args[0], args[2], None),
    r"torch\.device": lambda args, _: args[0],
    r"torch\.Size|builtins\.(frozen)?set": lambda args, _: tuple(*args),
    r"builtins\.getattr": lambda args, _: args[1],  # An enum's member, by name.
    r"_codecs\.encode": lambda args, _: args[0].encode("latin-1"),
    r"pathlib\.[\w.]*Path": lambda args, _: str(PurePosixPath(*args)),
    r"numpy\.dtype": _numpy_dtype,
    r"numpy\._?core\.multiarray\.scalar": lambda args, _: _numpy_values(*args),
    r"numpy\._?core\.multiarray\._reconstruct": lambda _, s: _numpy_values(s[2], s[4], s[1], "F" if s[3] else "C"),
}


def _restore(name: str, args: tuple[Any, ...], state: Any) -> Any:
    for pattern, restore in _RESTORERS.items():
        if re.fullmatch(pattern, name):
            return restore(args, state)
    if isinstance(state, tuple) and len(state) == 2 and all(isinstance(part, dict | None) for part in state):
        state = {**(state[0] or {}), **(state[1] or {})}  # An object with __slots__.
    if isinstance(state, dict):
        if name.startswith("omegaconf."):
            return state.get("_content", state.get("_val"))
        return Record(state.get("__dict__", state))  # pydantic keeps its fields one level down.
    if len(args) == 1 and isinstance(args[0], str | int):  # An enum's member, by value.
        return args[0]
    return Opaque(name)


class Restorer:
    """Walks once over a pickle's record. `storage` returns the flat tensor that a storage's record refers to."""

    def __init__(self, storage: Callable[[Pickled], Tensor] | None = None) -> None:
        self.storage = storage
        self.values = 0
        self.deepest = 0
        self.done: dict[int, tuple[Any, int, int]] = {}

    def restore(self, value: Any, depth: int = 0) -> Any:
        """Return `value` in plain form. What was shared stays shared, and a reference cycle ends in None."""
        self.values += 1
        check_extent(depth, self.values)
        if not isinstance(value, Pickled | dict | list | tuple | set | frozenset):
            return value
        if id(value) not in self.done:
            self.done[id(value)] = (None, 0, 0)
            before, outer, self.deepest = self.values, self.deepest, depth
            self.done[id(value)] = (self._compound(value, depth + 1), self.values - before, self.deepest - depth)
            self.values, self.deepest = before, outer
        result, values, height = self.done[id(value)]
        self.values, self.deepest = self.values + values, max(self.deepest, depth + height)
        check_extent(self.deepest, self.values)
        return result

    def _compound(self, value: Any, depth: int) -> Any:
        if isinstance(value, Pickled):
            return self._object(value, depth)
        if isinstance(value, dict):
            return {self._key(key, depth): self.restore(item, depth) for key, item in value.items()}
        items = [self.restore(item, depth) for item in value]
        return items if isinstance(value, list) else tuple(items)

    def _key(self, key: Any, depth: int) -> Any:
        restored = self.restore(key, depth)
        return restored if isinstance(restored, str | int | float) else str(restored)

    def _object(self, value: Pickled, depth: int) -> Any:
        if value.args is None:
            return _DTYPES.get(value.name, Opaque(value.name))
        if value.name == "storage" and self.storage:
            return self.storage(value)
        if value.name.startswith("collections.") and value.name.endswith(("Dict", "dict")):
            return self._compound(value.entries, depth)
        if value.entries:
            return Record(self._compound(value.entries, depth))
        if value.elements:
            return self._compound(value.elements, depth)
        return _restore(value.name, self._compound(value.args, depth), self.restore(value.state, depth))
