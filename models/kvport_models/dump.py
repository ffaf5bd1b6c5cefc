"""Writes a checkpoint's quantized weights, scales and zero points to a file, for `kvport dump`."""

import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from kvport_common.errors import KvportError, explained
from kvport_common.files import written_whole
from kvport_models.checkpoints.discovery import open_source
from kvport_models.checkpoints.formats import read_file
from kvport_models.checkpoints.unpickler import Unpickler
from kvport_models.loading import recognise
from kvport_models.options import FILE_OPTIONS, LoadOptions

_DUMPED = re.compile(r"_act|(quantized_\w+|_norm|zero_points?|\.g_idx|\.input_scale|\.codes|\.scales|\.block)$")


def _write_npz(arrays: Any, path: Path) -> None:
    with path.open("wb") as stream:  # Given a name, NumPy would add .npz to one that ends in .NPZ.
        np.savez(stream, **arrays)


_WRITERS: dict[str, Callable[[Any, Path], object]] = {
    ".pkl": lambda arrays, path: path.write_bytes(pickle.dumps(arrays)),
    ".npz": _write_npz,
    ".safetensors": safetensors.numpy.save_file,
}


def quantization_data(source: str | Path, options: LoadOptions | None = None) -> OrderedDict[str, np.ndarray]:
    """Return the quantized tensors that a checkpoint stores, in its own order."""
    options = options or LoadOptions()
    family, checkpoint = recognise(open_source(source, options), options)
    options.require_only(family.options | FILE_OPTIONS, f"a {family.name} checkpoint")
    tensors = family.quantized(checkpoint, options)
    if not tensors:
        raise KvportError(f"{source} holds no quantized weights or activations, so there is nothing to dump.")
    widened = {name: tensor.float() if tensor.dtype == torch.bfloat16 else tensor for name, tensor in tensors.items()}
    with explained(f"{source} holds a tensor that NumPy has no type for"):
        return OrderedDict((name, tensor.numpy().copy()) for name, tensor in widened.items())


def dump_path(out: str | Path) -> Path:
    """Return the path that a dump goes to, with .pkl added if it has no suffix. An unknown suffix is refused."""
    out = Path(out) if Path(out).suffix else Path(f"{out}.pkl")
    if out.suffix.lower() not in _WRITERS:
        raise KvportError(f"{out} names no format for a dump. End the name with one of {', '.join(_WRITERS)}.")
    return out


def is_dump(path: Path) -> bool:
    """Return whether a file is an earlier dump: it holds arrays with the names that dumps have, and nothing else."""
    try:
        with explained(f"{path} is no dump"), path.open("rb") as file:
            if path.suffix.lower() == ".pkl":
                names = list(Unpickler(file).load().entries)
            else:
                names = list(np.load(file) if path.suffix.lower() == ".npz" else read_file(path))
            return bool(names) and all(_DUMPED.search(name) for name in names)
    except KvportError:
        return False


def write_dump(arrays: Mapping[str, np.ndarray], out: str | Path) -> Path:
    """Write `arrays` whole or not at all, in the format that the suffix names. With no suffix, that is .pkl."""
    out = dump_path(out)
    ordered = OrderedDict((name, np.asarray(array, order="C")) for name, array in arrays.items())
    with written_whole(out) as draft, explained(f"{out} cannot be written", "Check the folder and its free space."):
        _WRITERS[out.suffix.lower()](ordered, draft)
    return out
