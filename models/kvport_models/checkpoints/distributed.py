"""Reads the folder that `torch.distributed.checkpoint` writes.

Its `.metadata` is a pickle that says where each piece of each tensor lies, and each piece is a small `torch.save`
archive inside a rank's file. torch's own reader would unpickle both without restriction.
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvport_common.errors import KvportError
from kvport_models.checkpoints.state_dicts import OPTIMIZER
from kvport_models.checkpoints.torch_file import read_saved_bytes
from kvport_models.checkpoints.unpickler import Unpickler
from kvport_models.checkpoints.values import Restorer

METADATA = ".metadata"
Piece = tuple[Any, dict[str, Any]]
"""Where it starts in the whole tensor, and where it is stored."""


def read_distributed(path: Path) -> dict[str, Any]:
    """Return what was saved, nested as it was, without the optimizer's state."""
    with path.open("rb") as file:
        record = Unpickler(file).load()
    metadata = _fields(record.state)
    pieces: dict[str, list[Piece]] = {}
    restorer = Restorer()
    for index, place in metadata["storage_data"].items():
        index = restorer.restore(index)
        pieces.setdefault(index["fqn"], []).append((index.get("offset"), restorer.restore(place)))
    nesting = restorer.restore(metadata.get("planner_data")) or {}
    contents: dict[str, Any] = {}
    for name, described in restorer.restore(metadata["state_dict_metadata"]).items():
        *outer, last = map(str, nesting.get(name, (name,)))
        if any(OPTIMIZER.search(key) for key in outer or [last.partition(".")[0]]):
            continue
        inner = contents
        for key in outer:
            inner = inner.setdefault(key, {})
        is_tensor = isinstance(described, dict) and "size" in described
        read = [(offset, _piece(path.parent, place)) for offset, place in pieces[name]]
        inner[last] = _joined(name, described["size"], read) if is_tensor else read[0][1]
    return contents


def _fields(state: Any) -> dict[str, Any]:
    """Return an object's fields. Those of a class with slots are pickled as a pair of dicts."""
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state


def _piece(folder: Path, place: dict[str, Any]) -> Any:
    file = folder / Path(place["relative_path"]).name
    if not file.is_file():
        raise KvportError(f"{folder} lacks {file.name}, one rank's shard. Copy every rank's file into the folder.")
    if place.get("transform_descriptors"):
        raise KvportError(f"{file} is compressed or encrypted. Save the checkpoint without extensions.")
    if not 0 <= place["offset"] <= place["offset"] + place["length"] <= file.stat().st_size:
        raise ValueError(f"{file.name} is cut short")
    with file.open("rb") as stream:
        stream.seek(place["offset"])
        return read_saved_bytes(bytearray(stream.read(place["length"])), file)


def _joined(name: str, size: tuple[int, ...], pieces: list[tuple[Any, Tensor]]) -> Tensor:
    stored = sum(min(piece.numel(), piece.untyped_storage().nbytes()) for _, piece in pieces)
    if stored != math.prod(size):
        raise ValueError(f"the pieces of {name} do not fill it")
    if len(pieces) == 1:
        return pieces[0][1].reshape(size)
    whole = torch.zeros(size, dtype=pieces[0][1].dtype)
    for offset, piece in pieces:
        if piece.numel():
            whole[tuple(slice(start, start + length) for start, length in zip(offset, piece.shape, strict=True))] = (
                piece
            )
    return whole
