"""Writes files atomically, and refuses outputs that would replace a model, a checkpoint or an input."""

import errno
import gc
import os
import re
import shutil
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvport_common.errors import KvportError
from kvport_common.signatures import FileType, file_type

AnyPath = str | os.PathLike[str]

_STAGING_PREFIX, _LOCK, _MARKER = ".kvport-", "writing.lock", "locked"
_OPEN_FILE = re.compile(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+")
_WEIGHTS = {FileType.ONNX, FileType.TORCH, FileType.LEGACY_TORCH, FileType.PICKLE, FileType.SAFETENSORS, FileType.GGUF}


def _weights_type(path: AnyPath) -> FileType | None:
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
    holds_weights = os.path.isfile(real) and real.endswith("_data") and _weights_type(real.removesuffix("_data"))
    if kind := "a model's weights" if holds_weights else _weights_type(real):
        raise KvportError(f"Cannot write {output}: it is {kind}, which would be lost. Give another name.")


def require_onnx_output(output: AnyPath) -> None:
    """Refuse to write a model over anything but an empty file, an ONNX model, or a .onnx file that is no checkpoint."""
    if not os.path.isfile(output) or not os.path.getsize(output) or (kind := _weights_type(output)) is FileType.ONNX:
        return
    if kind or not os.path.realpath(output).lower().endswith(".onnx"):
        raise KvportError(
            f"Cannot write {output}: it is {kind or 'not an ONNX file'}, and would be lost. "
            "Give the model a name of its own, such as model.onnx."
        )


def link_or_copy(source: Path, target: Path) -> None:
    """Make `target` a hard link to the file that `source` names or links to, or else a copy of it."""
    try:
        os.link(source.resolve(), target)
    except OSError:  # Another disk, or one without hard links.
        shutil.copyfile(source, target)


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
        with _copied_to(given) if _is_stream(given) else _moved_to(given) as staged:
            yield staged
    except OSError as error:
        raise KvportError(f"Cannot write {path}: {error.strerror or error}.") from error


def _is_stream(path: Path) -> bool:
    """Return whether the path names a pipe, a device, or a file that is already open, as /dev/stdout does."""
    return path.exists() and (not (path.is_file() or path.is_dir()) or bool(_OPEN_FILE.fullmatch(str(path))))


@contextmanager
def _copied_to(stream: Path) -> Iterator[Path]:
    with _staging(Path(tempfile.gettempdir())) as staging:
        yield (staged := staging / stream.name)
        if list(staging.iterdir()) != [staged]:
            raise KvportError(f"Cannot write {stream}: it is a pipe or a device, and this output has several files.")
        with staged.open("rb") as source, stream.open("ab") as target:
            shutil.copyfileobj(source, target)


@contextmanager
def _moved_to(given: Path) -> Iterator[Path]:
    real = Path(os.path.realpath(given))
    if real.is_symlink():
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
    real.parent.mkdir(parents=True, exist_ok=True)
    with _staging(real.parent) as staging:
        yield (staged := staging / given.name)
        if os.name == "nt":
            gc.collect()  # Windows does not move a file that an unreachable object still has mapped.
        files = sorted((file for file in staging.rglob("*") if file.is_file()), key=staged.__eq__)
        for file in files:
            with suppress(PermissionError), file.open("r+b") as stream:  # A hard link may be to a read-only file.
                os.fsync(stream.fileno())
        for file in files:
            # A reader looks for what was written beside the file beside the name that was given, link or not.
            place = real / file.relative_to(staged) if file.is_relative_to(staged) else given.with_name(file.name)
            place.parent.mkdir(parents=True, exist_ok=True)
            _keep_permissions(place if place.exists() else real, file)
            _move(file, place)


def _keep_permissions(old: Path, new: Path) -> None:
    """Give the new file the old one's mode, and its group and owner as far as this user may."""
    if not old.is_file() or new.stat().st_nlink > 1:  # The mode of a hard link is also that of the file it came from.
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
    """Yield an empty hidden folder in `parent`, and remove those that killed writers left there.

    A writer holds its folder's lock until it ends. It adds a marker once it has the lock, so a folder with a marker
    and a free lock is abandoned.
    """
    from filelock import FileLock

    for marker in list(parent.glob(f"{_STAGING_PREFIX}*/{_MARKER}")):
        with suppress(OSError, NotImplementedError):
            with FileLock(marker.with_name(_LOCK), timeout=0):
                pass
            _remove(marker.parent)
    hidden = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=parent))
    try:
        with FileLock(hidden / _LOCK):
            (hidden / _MARKER).touch()
            (hidden / "files").mkdir()
            yield hidden / "files"
    finally:
        _remove(hidden)


def _remove(hidden: Path) -> None:
    """Delete a staging folder. If a file in it stays mapped, which Windows will not delete, the next writer does it."""
    shutil.rmtree(hidden, ignore_errors=True)
    if hidden.exists():
        _release(sys.exception())
        shutil.rmtree(hidden, ignore_errors=True)
        with suppress(OSError):
            (hidden / _MARKER).touch()


def _release(error: BaseException | None) -> None:
    """Free the objects that only an exception's traceback or a reference cycle keeps alive, and so their mappings."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()
