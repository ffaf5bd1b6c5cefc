"""Resizes a model's own static KV cache to exactly the length of the text, so that it is no cache at all.

    before                                          after
    cache = zeros(8, heads, 2048, width)            cache = zeros(batch, heads, length, width)
    cache[:batch, :, positions] = keys              cache.copy_(keys)
    attend(queries, cache[:batch], mask)            attend(queries, cache, mask[..., :length])

The exporter then sees plain attention, and adds its own cache. `simplifying` checks that the logits stay the same.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from kvport_models.user_code.calling.arguments import CallInputs

_MAX_CACHE_LENGTH = 1 << 14
"""The most positions that a model is asked to make room for. Its mask may take the square of that."""
_SET_UP = ("setup_caches", "setup_cache", "set_kv_cache")
_MASKING = frozenset("masked_fill masked_fill_ where add add_ __add__ __radd__ __iadd__".split())


@dataclass(frozen=True)
class StaticCache:
    """Where a model keeps one preallocated cache tensor, and what its axes mean."""

    owner: str
    """The module that holds it, or the parameter of the forward pass that it is passed in."""
    name: str | int
    """Its attribute in that module, or its number among that parameter's tensors."""
    shape: tuple[int, ...]
    batch_axis: int | None
    length_axis: int

    @property
    def capacity(self) -> int:
        """The most positions that it has room for."""
        return self.shape[self.length_axis]


def set_up(model: nn.Module, context: int) -> bool:
    """Call the method with which the model makes its caches, if it has one."""
    method = next((getattr(model, name) for name in _SET_UP if callable(getattr(model, name, None))), None)
    if method is None:
        return False
    values = {
        "batch|bsz": 1,
        "len": min(context, _MAX_CACHE_LENGTH),
        "dtype": torch.float32,
        "device": torch.device("cpu"),
    }
    names = inspect.signature(method).parameters
    method(**{name: value for name in names for word, value in values.items() if re.search(word, name)})
    return True


def find_caches(
    model: nn.Module, passed: dict[str, Any], run: Callable[[], object], batch: int, length: int
) -> tuple[StaticCache, ...]:
    """Find the tensors of the model, or of `passed`, in which `run` writes `length` entries along one axis."""
    places: list[tuple[str, dict[Any, Any]]] = [
        *((owner, {**vars(module), **module._buffers}) for owner, module in model.named_modules()),
        *((owner, dict(enumerate(tree_flatten(value)[0]))) for owner, value in passed.items()),
    ]
    held = [
        (owner, name, tensor, tensor._version)
        for owner, place in places
        for name, tensor in place.items()
        if isinstance(tensor, Tensor) and tensor.ndim >= 3 and tensor.is_floating_point() and not tensor.is_inference()
    ]
    run()
    written = [(owner, name, tensor.zero_()) for owner, name, tensor, version in held if tensor._version != version]
    if written:
        run()
    caches = []
    for owner, name, tensor in written:
        used = (tensor.nonzero().amax(0) + 1).tolist() if tensor.any() else []
        lengths = [axis for axis, count in enumerate(used) if count == length < tensor.shape[axis]]
        batches = [axis for axis, count in enumerate(used) if count == batch]
        if len(lengths) == 1:
            caches.append(StaticCache(owner, name, tuple(tensor.shape), next(iter(batches), None), lengths[0]))
    return tuple(caches)


@contextmanager
def resized_caches(caches: tuple[StaticCache, ...], call: CallInputs, keywords: dict[str, Any]) -> Iterator[None]:
    """Replace each cache, in the model or in `keywords`. The caller puts the module's attributes back."""
    live = []
    for cache in caches:
        sizes = {cache.batch_axis: call.batch, cache.length_axis: call.length}
        shape = [sizes.get(axis, size) for axis, size in enumerate(cache.shape)]
        live.append((call.ids.new_zeros(shape, dtype=torch.float32), cache))
        if isinstance(cache.name, str):
            setattr(call.model.get_submodule(cache.owner), cache.name, live[-1][0])
        else:
            tensors, structure = tree_flatten(keywords[cache.owner])
            tensors[cache.name] = live[-1][0]
            keywords[cache.owner] = tree_unflatten(tensors, structure)
    with _WholeCacheMode(live, call.length):
        yield


class _WholeCacheMode(TorchFunctionMode):
    """Reads and writes all of a cache's sequences and positions, whichever the model names, and cuts masks to fit."""

    def __init__(self, live: list[tuple[Tensor, StaticCache]], length: int) -> None:
        super().__init__()
        self.caches = {id(tensor): cache for tensor, cache in live}
        self.capacities = {cache.capacity for cache in self.caches.values()}
        self.length = length

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if cache := self.caches.get(id(args[0])) if args else None:
            if name == "__getitem__":
                return _whole_index(args[0], args[1], cache)
            if name == "__setitem__":
                _whole_index(args[0], args[1], cache).copy_(args[2])
                return None
            if name == "index_copy_" and len(args) == 4:
                return args[0].copy_(args[3])
        if func is F.scaled_dot_product_attention:
            args = (*args[:3], *map(self._cut, args[3:]))
            kwargs = {key: self._cut(value) if key == "attn_mask" else value for key, value in kwargs.items()}
        elif name in _MASKING and any(map(self._is_scores, args)):
            args = tuple(map(self._cut, args))
        return func(*args, **kwargs)

    def _is_scores(self, value: Any) -> bool:
        is_float = isinstance(value, Tensor) and value.ndim >= 3 and value.is_floating_point()
        return is_float and all(map(self._is_length, value.shape[-2:]))

    def _is_length(self, size: int) -> bool:
        """Return whether a size is the length.

        Symbolic sizes are not compared, which would tie a trace to some lengths.
        """
        return (
            size == self.length if isinstance(size, int) and isinstance(self.length, int) else not isinstance(size, int)
        )

    def _cut(self, mask: Any) -> Any:
        width = mask.shape[-1] if isinstance(mask, Tensor) and mask.ndim > 1 else None
        return mask[..., : self.length] if isinstance(width, int) and width in self.capacities else mask


def _whole_index(tensor: Tensor, index: Any, cache: StaticCache) -> Tensor:
    """Return `tensor[index]`, with every sequence and position."""
    parts = list(index) if isinstance(index, tuple) else [index]
    for place in [place for place, part in enumerate(parts) if part is Ellipsis]:
        parts[place : place + 1] = [slice(None)] * (tensor.ndim - len(parts) + 1)
    whole = (cache.batch_axis, cache.length_axis)
    parts = [slice(None) if axis in whole and not isinstance(part, int) else part for axis, part in enumerate(parts)]
    is_all = all(isinstance(part, slice) and part.start is part.stop is part.step is None for part in parts)
    return tensor if is_all else tensor[tuple(parts)]
