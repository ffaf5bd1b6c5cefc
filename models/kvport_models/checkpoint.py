"""A checkpoint as it was read, with its weights found and their names cleaned."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from kvport_models.errors import LoadError, listed
from kvport_models.limits import MAX_INFLATION, SPARE_ELEMENTS
from kvport_models.reading.formats import read_file

WRAPPERS = ("model_state_dict", "state_dict", "model", "model_state", "module", "net", "weights")
_PREFIXES = re.compile(r"^((module|_orig_mod)\.)+|(?<![^.])(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    contents: dict[Any, Any]
    """Everything in the file."""
    weights: dict[str, Tensor]
    """Under clean names, in their stored types, and perhaps still on disk."""
    wrapper: str | None
    """The key that the weights were under."""
    prefixes: list[str]
    """What was dropped from their names."""
    hub_name: str | None = None

    @property
    def folder(self) -> Path:
        return self.path.parent

    def shape(self, name: str, rank: int = 2) -> tuple[int, ...]:
        """The shape of a tensor that a family reads its sizes from."""
        if name not in self.weights or self.weights[name].ndim != rank or not self.weights[name].numel():
            raise LoadError(
                f"{self.path} lacks the {rank}-dimensional tensor {name}. "
                "If the model's code was changed, name it with --model FILE.py:Name."
            )
        return tuple(self.weights[name].shape)

    def count(self, prefix: str) -> int:
        """How many numbered modules there are under `prefix`."""
        return len({name[len(prefix) :].partition(".")[0] for name in self.weights if name.startswith(prefix)})


def read_checkpoint(path: Path, hub_name: str | None = None) -> Checkpoint:
    """Read a file. If it holds no weights, `weights` is empty."""
    contents = read_file(path)
    if not isinstance(contents, dict):
        raise LoadError(f"{path} holds a {type(contents).__name__}, not a dict of weights. Save model.state_dict().")
    wrapper, stored = _find_weights(contents)
    weights = {clean_name(name): tensor for name, tensor in stored.items()}
    if len(weights) < len(stored):
        twice = [name for name in stored if name != clean_name(name) and clean_name(name) in stored] or list(stored)
        raise LoadError(f"{path} holds weights both with and without a prefix: {listed(twice)}. Save one set.")
    _check_size(path, weights)
    prefixes = sorted({match[0] for name in stored for match in _PREFIXES.finditer(name)})
    return Checkpoint(path, contents, weights, wrapper, prefixes, hub_name)


def clean_name(name: str) -> str:
    """A tensor's name without what torch.compile and the parallel wrappers add."""
    return _PREFIXES.sub("", name)


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for the names of one tied tensor."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _find_weights(contents: dict[Any, Any]) -> tuple[str | None, dict[str, Tensor]]:
    if "_modules" in contents:
        return None, dict(_module_tensors(contents))
    for key in WRAPPERS:
        if isinstance(contents.get(key), dict):
            inner, weights = _find_weights(contents[key])
            if weights:
                return f"{key}.{inner}" if inner else key, weights
    if weights := _tensors(contents):
        return None, weights
    others = {str(key): _tensors(value) for key, value in contents.items() if isinstance(value, dict)}
    found = [(key, weights) for key, weights in others.items() if weights]
    return found[0] if len(found) == 1 else (None, {})


def _tensors(values: dict[Any, Any]) -> dict[str, Tensor]:
    """The tensors of a state dict; nothing for a dict whose only tensors are a loss or a generator's state."""
    tensors = {name: value for name, value in values.items() if isinstance(name, str) and isinstance(value, Tensor)}
    return tensors if any(tensor.ndim > 1 for tensor in tensors.values()) else {}


def _module_tensors(module: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """What state_dict() would give for a module that was pickled whole."""
    transient = module.get("_non_persistent_buffers_set")
    for kind in ("_parameters", "_buffers", "_modules"):
        for name, value in module[kind].items() if isinstance(module.get(kind), dict) else ():
            if isinstance(value, dict):
                yield from _module_tensors(value, f"{prefix}{name}.")
            elif isinstance(value, Tensor) and not (isinstance(transient, tuple) and name in transient):
                yield f"{prefix}{name}", value


def _check_size(path: Path, weights: dict[str, Tensor]) -> None:
    """Strides let a few bytes pose as a huge tensor, which would be allocated when it is copied."""
    claimed = sum({identity(tensor): tensor.numel() for tensor in weights.values()}.values())
    if path.suffix != ".json" and claimed > max(SPARE_ELEMENTS, MAX_INFLATION * path.stat().st_size):
        raise LoadError(f"{path} claims {claimed:,} weights, past the limit for a file of its size. It is damaged.")
