"""Writing a file whole or not at all, and never over someone's work."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvport_common.errors import KvportError
from kvport_common.signatures import FileType, file_type

AnyPath = str | os.PathLike[str]

_STAGING_PREFIX, _STAGING_LOCK = ".kvport-", "writing.lock"
_OPEN_FILE = re.compile(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+")
_WEIGHTS = {FileType.ONNX, FileType.TORCH, FileType.LEGACY_TORCH, FileType.PICKLE, FileType.SAFETENSORS, FileType.GGUF}


def weights_in(path: AnyPath) -> FileType | None:
    """Return the file's type if it is a model or a checkpoint, and otherwise None."""
    if not os.path.isfile(path):
        return None
    with suppress(OSError):
        return kind if (kind := file_type(path)) in _WEIGHTS else None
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
    if not os.path.isfile(output) or not os.path.getsize(output) or (kind := weights_in(output)) is FileType.ONNX:
        return
    if kind or not os.path.realpath(output).lower().endswith(".onnx"):
        raise KvportError(
            f"Cannot write {output}: it is {kind or 'not an ONNX file'}, and would be lost. "
            "Give the model a name of its own, such as model.onnx."
        )


@contextmanager
def written_whole(path: AnyPath, *, folder: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the same name. On success it, and all that was written beside it, moves into place.

    The named file moves last, so it never appears before a file that it refers to. A link stays, and the file that it
    points to is replaced. A file that is replaced keeps its mode. A pipe or a device gets the bytes once all are there.
    """
    given = Path(path).absolute()
    if ".." in given.parts:  # After a link, it is the parent of the link's target, as it is to every other program.
        given = Path(os.path.normpath(Path(os.path.realpath(given.parent), given.name)))
    try:
        if given.exists() and given.is_dir() != folder:
            raise KvportError(f"Cannot write {path}: it is a {'file' if folder else 'folder'}. Give another name.")
        if given.exists() and not os.access(given, os.W_OK):
            raise KvportError(f"Cannot write {path}: it is read-only. Change its mode, or give another name.")
        with _poured_into(given) if _is_stream(given) else _moved_to(given) as draft:
            yield draft
    except OSError as error:
        raise KvportError(f"Cannot write {path}: {error.strerror or error}.") from error


def _is_stream(path: Path) -> bool:
    """Whether the path names a pipe, a device, or a file that this process already has open, as /dev/stdout does."""
    return path.exists() and (not (path.is_file() or path.is_dir()) or bool(_OPEN_FILE.fullmatch(str(path))))


@contextmanager
def _poured_into(stream: Path) -> Iterator[Path]:
    with _staging(Path(tempfile.gettempdir())) as staging:
        yield (draft := staging / stream.name)
        if list(staging.iterdir()) != [draft]:
            raise KvportError(f"Cannot write {stream}: it is a pipe or a device, and this output has several files.")
        with draft.open("rb") as source, stream.open("ab") as target:
            shutil.copyfileobj(source, target)


@contextmanager
def _moved_to(given: Path) -> Iterator[Path]:
    real = Path(os.path.realpath(given))
    if real.is_symlink():
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
    real.parent.mkdir(parents=True, exist_ok=True)
    with _staging(real.parent) as staging:
        yield (draft := staging / given.name)
        files = sorted((file for file in staging.rglob("*") if file.is_file()), key=draft.__eq__)
        for file in files:
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())
        for file in files:
            # A reader looks for what was written beside the file beside the name that was given, link or not.
            place = real / file.relative_to(draft) if file.is_relative_to(draft) else given.with_name(file.name)
            place.parent.mkdir(parents=True, exist_ok=True)
            _keep_permissions(place if place.exists() else real, file)
            _move(file, place)


def _keep_permissions(old: Path, new: Path) -> None:
    """Give the new file the old one's mode, and its group and owner as far as this user may."""
    if not old.is_file():
        return
    status = old.stat()
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)
    with suppress(OSError):  # Some file systems have no modes.
        new.chmod(status.st_mode & 0o777)


def _move(file: Path, place: Path) -> None:
    try:
        file.replace(place)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.move(file, place)  # The link and its file are on different file systems.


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
