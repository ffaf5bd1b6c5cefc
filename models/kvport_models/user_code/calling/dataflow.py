"""Follows a forward pass, to tell which weights each of its results was computed from."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_IDS = ""
"""Stands for the token ids among the names of the weights."""


class Dataflow(TorchFunctionMode):
    """While it is active, labels the memory of each op's result with the weights behind all of the op's inputs."""

    def __init__(self, model: nn.Module, ids: Tensor) -> None:
        super().__init__()
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.numel()}
        self.read: set[str] = set()
        self.tables: set[tuple[int, int]] = set()
        """The shape of each embedding that was looked up by the ids."""
        self._sources: dict[int, frozenset[str]] = {}
        self._alive: list[Tensor] = []  # So that no address is used twice.
        for name, tensor in {**self.weights, _IDS: ids}.items():
            self._add(tensor, frozenset([name]))

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if written := list(_tensors(args[0] if func is Tensor.__setitem__ else result)):
            sources = frozenset().union(*map(self._of, _tensors([args, list((kwargs or {}).values())])))
            self.read |= sources
            for tensor in written:
                self._add(tensor, sources)
        if func is F.embedding and _IDS in self._of(args[0]):
            self.tables.add((args[1].shape[0], args[1].shape[1]))
        return result

    def missing_from(self, logits: Tensor) -> list[str]:
        """Return the weights that the pass read, and that have no part in `logits`."""
        reached = self._of(logits)
        return [name for name in self.weights if name in self.read and name not in reached]

    def unread(self) -> list[str]:
        """Return the weights that the pass did not read. An idle expert does not count if a numbered sibling ran."""
        kinds = {re.sub(r"\d+", "N", name) for name in self.read}
        return [name for name in self.weights if re.sub(r"\d+", "N", name) not in kinds]

    def _of(self, tensor: Tensor) -> frozenset[str]:
        return self._sources.get(_address(tensor), frozenset())

    def _add(self, tensor: Tensor, sources: frozenset[str]) -> None:
        self._alive.append(tensor)
        self._sources[_address(tensor)] = self._of(tensor) | sources


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage()._cdata
    except (RuntimeError, NotImplementedError):  # Sparse and wrapped tensors have no storage.
        return id(tensor)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors(part)
