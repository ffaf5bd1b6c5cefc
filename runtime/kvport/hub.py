"""Finds the exported file that a path or a hub name stands for, and downloads it if need be."""

import os
import re
import tempfile
from pathlib import Path, PurePosixPath

from kvport.format.model_file import TRAILER_BYTES, has_trailer, read_model_file
from kvport_common.errors import ModelFileError, explained, listed
from kvport_common.files import link_or_copy
from kvport_common.hub import (
    CHECK_THE_NAME,
    REPOSITORY_NAME,
    HubRepository,
    is_hub_name,
    is_offline,
    not_cached,
    refuse_url,
)
from kvport_common.signatures import CHECKPOINT_SUFFIXES

_HUB_MODEL = re.compile(rf"(?P<name>{REPOSITORY_NAME})(@(?P<revision>\w[\w./-]*))?(:(?P<file>.+))?")
_FILE_SUFFIXES = (".onnx", ".gguf", *CHECKPOINT_SUFFIXES)


def local_path(model: str | os.PathLike[str]) -> Path:
    """Return the path of `model`: a path, or a string `owner/name[@revision][:file.onnx]`, which is downloaded."""
    if isinstance(model, str):
        refuse_url(model)
        if found := _as_hub_model(model):
            repository = HubRepository(found["name"], found["revision"])
            return _download_model(repository, found["file"] or _only_model(repository))
    return Path(model)


def _as_hub_model(model: str) -> re.Match[str] | None:
    """Parse a hub name. What exists is a path, and so is what looks like a mistyped one: it is not sent to the hub."""
    found = _HUB_MODEL.fullmatch(model)
    if found is None or os.path.lexists(model):
        return None
    is_marked = found["revision"] or found["file"]
    return found if is_marked or (is_hub_name(model) and not model.lower().endswith(_FILE_SUFFIXES)) else None


def _only_model(repository: HubRepository) -> str:
    """Name the repository's one .onnx file, or ask the user to choose."""
    files, name = repository.list_files(".onnx"), repository.name
    if len(files) == 1:
        return files[0]
    export_first = f"If it is a PyTorch model, export it first: kvport export {name} model.onnx"
    if files:
        revision = f"@{repository.revision}" if repository.revision else ""
        raise ModelFileError(
            f"{name} has several .onnx files: {listed(files)}. Name one that kvport wrote, as in "
            f"{name}{revision}:{files[0]}\n{export_first}"
        )
    if is_offline():
        raise not_cached(name)
    raise ModelFileError(f"{name} is no file or folder, and on the hub it has no .onnx file. {export_first}")


def _download_model(repository: HubRepository, filename: str) -> Path:
    """Download a model, and from the same commit the file that holds its weights if it is too large for one."""
    if not repository.is_cached(filename):  # Most ONNX files on the hub are other tools', and some are very large.
        _refuse_foreign(repository, filename, repository.peek_at_end(filename, TRAILER_BYTES))
    path = _download(repository, filename)
    with path.open("rb") as stream:
        stream.seek(max(path.stat().st_size - TRAILER_BYTES, 0))
        _refuse_foreign(repository, filename, stream.read())
    if data := read_model_file(path).record.get("external_data"):
        weights = _download(repository, str(PurePosixPath(filename).parent / PurePosixPath(data["name"]).name))
        if weights.is_symlink():
            _replace_link(weights)
    return path


def _refuse_foreign(repository: HubRepository, filename: str, last_bytes: bytes | None) -> None:
    """Refuse a file whose last bytes, if they are known, show that it is no exported model."""
    if last_bytes is not None and not has_trailer(last_bytes):
        raise ModelFileError(
            f"{filename} in {repository.name} was not written by `kvport export`, or is truncated. kvport runs only "
            "its own files, so export the PyTorch model that it was made from: kvport export OWNER/NAME model.onnx"
        )


def _replace_link(link: Path) -> None:
    """Put the file itself in the place of the cache's symbolic link.

    ONNX Runtime reads weights only from the model's own folder. The cache may hold plain files, as it does on Windows.
    """
    what = f"{link} cannot be replaced by the file that it links to"
    with explained(what, "Make the hub's cache writable."), tempfile.TemporaryDirectory(dir=link.parent) as folder:
        link_or_copy(link, file := Path(folder, link.name))
        file.replace(link)


def _download(repository: HubRepository, filename: str) -> Path:
    if path := repository.download(filename):
        return path
    if is_offline():
        raise not_cached(f"{filename} of {repository.name}")
    raise ModelFileError(f"The hub has no {filename} in {repository.name}. {CHECK_THE_NAME}")
