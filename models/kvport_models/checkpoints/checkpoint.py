"""Reads a file into a `Checkpoint`, with its weights found and their names cleaned."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from kvport_common.errors import KvportError, Remedy, listed
from kvport_models.checkpoints.formats import read_file
from kvport_models.checkpoints.hub import Repository
from kvport_models.checkpoints.limits import MAX_INFLATION, SPARE_ELEMENTS
from kvport_models.checkpoints.prefixes import clean_name, dropped_prefixes, without_prefix
from kvport_models.checkpoints.state_dicts import choose_state_dict
from kvport_models.checkpoints.torch_file import Checksums


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint file as it was read, before any model is built."""

    path: Path
    contents: dict[Any, Any]
    """Everything in the file."""
    weights: dict[str, Tensor]
    """The state dict, under clean names, in their stored types, and perhaps still on disk."""
    wrapper: str | None
    """The key that the weights were under."""
    prefixes: list[str]
    """What was dropped from their names."""
    notes: list[str] = field(default_factory=list)
    """Which file and which weights were taken, where there were others."""
    repository: Repository | None = None
    above: tuple[Path, ...] = ()
    """The folders that were passed on the way down to the file, the nearest first."""

    @property
    def folder(self) -> Path:
        """The folder that holds the file."""
        return self.path.parent

    @property
    def folders(self) -> list[Path]:
        """The folders in which its tokenizer and its config may be, the nearest first."""
        return [self.folder, *self.above]

    def beside(self, name: str) -> Path | None:
        """Return the nearest file of this name in `folders`, or None."""
        return next((folder / name for folder in self.folders if (folder / name).is_file()), None)

    def without(self, prefix: str) -> "Checkpoint":
        """Return the checkpoint with a training wrapper's prefix dropped from its tensors' names."""
        if not prefix:
            return self
        return replace(self, weights=without_prefix(self.weights, prefix), prefixes=[*self.prefixes, prefix])

    def shape(self, name: str, rank: int = 2) -> tuple[int, ...]:
        """Return the shape of a tensor that a family reads its sizes from. A missing one is refused."""
        if name not in self.weights or self.weights[name].ndim != rank or not self.weights[name].numel():
            raise KvportError(
                f"{self.path} lacks the {rank}-dimensional tensor {name}. "
                "If the model's code was changed, name it with --script FILE.py or --model FILE.py:Name.",
                Remedy(script="SCRIPT.py"),
            )
        return tuple(self.weights[name].shape)

    def count(self, prefix: str) -> int:
        """Return how many numbered modules there are under `prefix`."""
        return len({name[len(prefix) :].partition(".")[0] for name in self.weights if name.startswith(prefix)})


def read_checkpoint(path: Path, key: str | None = None, verify: bool = True) -> Checkpoint:
    """Read a file, and take the state dict under `key`, or the likeliest. If it holds none, `weights` is empty.

    With `verify`, the bytes of those weights are compared with the file's checksums.
    """
    checksums = Checksums()
    contents = read_file(path, checksums)
    if isinstance(contents, list | tuple):
        contents = {str(index): item for index, item in enumerate(contents)}
    if not isinstance(contents, dict):
        raise KvportError(f"{path} holds a {type(contents).__name__}, not a dict of weights. Save model.state_dict().")
    wrapper, stored, notes = choose_state_dict(contents, key, path)
    weights = {clean_name(name): tensor for name, tensor in stored.items()}
    if len(weights) < len(stored):
        twice = [name for name in stored if name != clean_name(name) and clean_name(name) in stored] or list(stored)
        raise KvportError(f"{path} holds weights both with and without a prefix: {listed(twice)}. Save one set.")
    _check_size(path, weights)
    if verify:
        checksums.verify(stored)
    return Checkpoint(path, contents, weights, wrapper or None, dropped_prefixes(stored), notes)


def tensor_identity(tensor: Tensor) -> tuple[Any, ...]:
    """Return a key that is equal for all the names of one tied tensor."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _check_size(path: Path, weights: dict[str, Tensor]) -> None:
    """Refuse a small file whose strides make it pose as huge tensors, which a copy would allocate."""
    claimed = sum({tensor_identity(tensor): tensor.numel() for tensor in weights.values()}.values())
    is_index = path.suffix == ".json" or path.name == ".metadata"
    if not is_index and claimed > max(SPARE_ELEMENTS, MAX_INFLATION * path.stat().st_size):
        raise KvportError(f"{path} claims {claimed:,} weights, past the limit for a file of its size. It is damaged.")
