"""Writing a file whole or not at all, and never over someone's work."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvport.errors import KvportError

AnyPath = str | os.PathLike[str]

_ONNX_MODEL = "an ONNX model"
_STAGING_PREFIX, _STAGING_LOCK = ".kvport-", "writing.lock"
_WEIGHTS = {
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]": _ONNX_MODEL,
    rb"PK\x03\x04.{26}[^/]*/(data\.pkl|\.?data/|\.format_version|version|byteorder)": "a PyTorch checkpoint",
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19": "a PyTorch checkpoint",
    rb"\x80[\x02-\x05]": "a pickle",
    rb".{4}\0{4}\{": "a safetensors file",
    rb"GGUF": "a GGUF model",
}


def weights_in(path: AnyPath) -> str | None:
    """What kind of model or checkpoint the file at `path` is, by its first bytes. None for anything else."""
    if not os.path.isfile(path):
        return None
    with suppress(OSError), open(path, "rb") as stream:
        start = stream.read(512)
        return next((kind for pattern, kind in _WEIGHTS.items() if re.match(pattern, start, re.DOTALL)), None)
    return None


def require_apart(output: AnyPath, *inputs: AnyPath | None) -> None:
    """Refuse an output that is one of a command's inputs, under any name or through a link."""
    for given in inputs:
        if given is not None and os.path.isfile(given) and os.path.isfile(output) and os.path.samefile(given, output):
            raise KvportError(f"Cannot write {output}: it is the input {given}. Give the output a name of its own.")


def require_safe_output(output: AnyPath, *inputs: AnyPath | None) -> None:
    """Refuse an output that is an input, a checkpoint, a model, or the file that holds a large model's weights."""
    require_apart(output, *inputs)
    real = os.path.realpath(output)
    holds_weights = os.path.isfile(real) and real.endswith("_data") and weights_in(real.removesuffix("_data"))
    if kind := "a model's weights" if holds_weights else weights_in(real):
        raise KvportError(f"Cannot write {output}: it is {kind}, which would be lost. Give another name.")


def require_onnx_output(output: AnyPath) -> None:
    """A model replaces only an empty file, an ONNX file, or one that is named .onnx and is no checkpoint."""
    if not os.path.isfile(output) or not os.path.getsize(output) or (kind := weights_in(output)) == _ONNX_MODEL:
        return
    if kind or not os.path.realpath(output).lower().endswith(".onnx"):
        raise KvportError(
            f"Cannot write {output}: it is {kind or 'not an ONNX file'}, and would be lost. "
            "Give the model a name of its own, such as model.onnx."
        )


@contextmanager
def written_whole(path: AnyPath, *, folder: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the same name. On success it, and all that was written beside it, moves into place.

    The named file moves last, so it never appears before a file that it refers to.
    """
    target = Path(os.path.abspath(path))
    if target.exists() and target.is_dir() != folder:
        raise KvportError(f"Cannot write {path}: it is a {'file' if folder else 'folder'}. Give another name.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _staging(target.parent) as staging:
            draft = staging / target.name
            yield draft
            files = sorted((file for file in staging.rglob("*") if file.is_file()), key=draft.__eq__)
            for file in files:
                with file.open("r+b") as stream:
                    os.fsync(stream.fileno())
            for file in files:
                place = target.parent / file.relative_to(staging)
                place.parent.mkdir(parents=True, exist_ok=True)
                file.replace(place)
    except OSError as error:
        raise KvportError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def _staging(parent: Path) -> Iterator[Path]:
    """An empty hidden folder in `parent`. Its writer holds a lock, so one that a killed writer left can be told."""
    from filelock import FileLock

    for lock in parent.glob(f"{_STAGING_PREFIX}*/{_STAGING_LOCK}"):
        with suppress(OSError, NotImplementedError), FileLock(lock, timeout=0):
            shutil.rmtree(lock.parent, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=parent) as hidden, FileLock(Path(hidden, "new.lock")):
        with suppress(OSError):  # Named only once it is held. Windows refuses, and so keeps a killed writer's folder.
            Path(hidden, "new.lock").rename(Path(hidden, _STAGING_LOCK))
        Path(hidden, "files").mkdir()
        yield Path(hidden, "files")
