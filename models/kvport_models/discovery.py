"""Finds the weights file that a source means."""

import re
from pathlib import Path

from kvport_models import hub
from kvport_models.checkpoint import Checkpoint, read_checkpoint
from kvport_models.errors import LoadError, listed

_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
_TRAINING_DATA = ("train.bin", "val.bin", "test.bin")
_PREFERRED = (
    r"ckpt\.pt",
    r"best\.pt",
    r"latest\.pt",
    r"step_(\d+)\.pt",
    r"quantized_weight\.pt",
    *map(re.escape, hub.WEIGHTS_FILES),
    r".+_best\.pt",
    r".+_latest\.pt",
)


def open_source(source: str | Path) -> Checkpoint:
    """Read a checkpoint file, the one that a folder holds, or a hub model's."""
    path = Path(source).expanduser()
    if path.is_dir():
        return read_checkpoint(find_weights(path))
    if path.exists():
        return read_checkpoint(path)
    name = None if path.suffix in _SUFFIXES else hub.name_of(source)
    if name is None:
        raise LoadError(f"There is no file or folder {source}. Check the path; a hub name has the form owner/name.")
    return read_checkpoint(hub.download_weights(name), name)


def find_weights(folder: Path) -> Path:
    """The file with the most preferred name (of several steps, the highest), or else the only weights file."""
    names = sorted(path.name for path in folder.glob("*") if path.is_file())
    for pattern in _PREFERRED:
        if matches := [match for name in names if (match := re.fullmatch(pattern, name))]:
            return folder / max(matches, key=lambda match: [int(step) for step in match.groups()])[0]
    candidates = [name for name in names if name.endswith(_SUFFIXES) and name not in _TRAINING_DATA]
    if len(candidates) > 1:
        raise LoadError(f"{folder} holds several weights files: {listed(candidates)}. Name the one to use.")
    if not candidates:
        raise LoadError(f"{folder} holds no weights file ({', '.join(_SUFFIXES)}). Name the checkpoint or its folder.")
    return folder / candidates[0]
