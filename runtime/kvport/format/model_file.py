"""Reads an exported file, without protobuf, and checks that it is intact.

Protobuf merges fields that are appended to a message, so the file is one valid ONNX model made of four sections:
the graph, the weights, the manifest (a metadata entry) and a trailer (a last metadata entry of fixed size).
"""

from __future__ import annotations

import hashlib
import json
import mmap
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import xxhash

from kvport_common.errors import ModelFileError
from kvport_common.signatures import HEAD_BYTES, FileType, identify

if TYPE_CHECKING:
    from kvport.format.manifest import Manifest

FORMAT_VERSION = 3
"""The version that this kvport writes. It reads every earlier one too."""
MANIFEST_KEY = "kvport.manifest"
TRAILER_KEY = "kvport.trailer"
FOLDER_MODEL = Path("onnx", "model.onnx")
MAX_MANIFEST_BYTES = 256 << 20

# The version comes last, so that every later format can keep it in the same place.
TRAILER = "{graph_end:016x} {manifest_start:016x} {manifest_end:016x} {structure} {whole} kvport format {version:08d}"
_FIELDS = re.compile(rb"([0-9a-f]{16}) ([0-9a-f]{16}) ([0-9a-f]{16}) ([0-9a-f]{64}) ([0-9a-f]{64}) kvport format \d{8}")
_VERSION = re.compile(rb" kvport format (\d{8})\Z")
TRAILER_BYTES = 203
UNHASHED_BYTES = 87  # From the hash of the whole file to the end.

_MAPPED_BYTES = 4 << 20  # Bytes that are mapped at a time, for hashing.

_EXPORT_FIRST = ". Run `kvport export` on it first"
_WAYS_OUT = {
    FileType.EMPTY: "",
    FileType.LFS_POINTER: ", not the model itself. Run `git lfs pull`",
    FileType.TORCH: _EXPORT_FIRST,
    FileType.LEGACY_TORCH: _EXPORT_FIRST,
    FileType.SAFETENSORS: _EXPORT_FIRST,
    FileType.ZIP: f", such as a PyTorch checkpoint{_EXPORT_FIRST}",
    FileType.PICKLE: f", such as a PyTorch checkpoint{_EXPORT_FIRST}",
    FileType.GGUF: ", which kvport does not read",
    FileType.HTML: ", perhaps from a failed download",
    FileType.ONNX: " that is truncated, or that `kvport export` did not write. Copy or export it again",
}


@dataclass(frozen=True)
class ModelFile:
    """An exported file whose graph and manifest are intact."""

    path: Path
    version: int
    manifest_text: bytes = field(repr=False)
    graph_end: int
    checksum: str
    stamp: tuple[int, ...]
    """Its inode, size and time, which change when the file is written to or replaced."""

    @cached_property
    def manifest(self) -> Manifest:
        """The validated manifest."""
        manifest = _parse(self.path, self.manifest_text)
        _check_external_data(self.path, manifest)
        return manifest

    @cached_property
    def record(self) -> dict[str, Any]:
        """The manifest as plain JSON. Loading starts on it, since pydantic takes a while to import."""
        return dict(json.loads(self.manifest_text))

    @property
    def weights_path(self) -> Path:
        """The file that holds the weights: this one, or the external data beside it."""
        return _weights_path(self.path, self.manifest)

    def verify_weights(self) -> None:
        """Check every weight, by the quickest checksum that the file has."""
        if self.manifest.weights_hash is None:
            self.verify_checksum()
        elif hash_weights(self.path, self.manifest) != self.manifest.weights_hash:
            raise _damaged(self.weights_path, "the checksum of its weights does not match")

    def require_unchanged(self) -> None:
        """Raise if the file has been written to or replaced since it was read."""
        if not self.path.exists() or _stamp(self.path) != self.stamp:
            raise ModelFileError(f"{self.path} changed while it was being loaded. Load it again.")

    def verify_checksum(self) -> None:
        """Check the SHA-256 of the whole file, and of any external data."""
        if digest(self.path, self.path.stat().st_size - UNHASHED_BYTES) != self.checksum:
            raise _damaged(self.path, "its checksum does not match")
        data = self.manifest.external_data
        if data and digest(self.path.with_name(data.name), data.size) != data.sha256:
            raise _damaged(self.path.with_name(data.name), "its checksum does not match")


def locate(path: str | os.PathLike[str]) -> Path:
    """Return the path of the ONNX file, given that or a folder that export wrote."""
    given = Path(path)
    return given / FOLDER_MODEL if (given / FOLDER_MODEL).is_file() else given


def is_exported(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is meant as an exported model, sound or not, and not as a checkpoint."""
    file = locate(path)
    if file.suffix.lower() == ".onnx":
        return True
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        size = stream.seek(0, os.SEEK_END)
        return has_trailer(_span(stream, max(size - TRAILER_BYTES, 0), size))


def has_trailer(last_bytes: bytes) -> bool:
    """Return whether these are the last bytes of an exported file, of any version."""
    return bool(_VERSION.search(last_bytes))


def open_model_file(path: str | os.PathLike[str]) -> ModelFile:
    """Read a file and validate its manifest. The weights are not checked."""
    file = read_model_file(path)
    _ = file.manifest
    return file


def read_model_file(path: str | os.PathLike[str]) -> ModelFile:
    """Read a file, and leave the validation of its manifest to the first use."""
    file = locate(path)
    if file.is_dir():
        raise ModelFileError(f"{file} is a folder with no exported model. Run `kvport export` on it first.")
    try:
        with file.open("rb") as stream:
            return _read(file, stream)
    except OSError as error:
        raise ModelFileError(f"Cannot read {file}: {error.strerror}.") from error


def digest(path: Path, size: int) -> str:
    """Return the SHA-256 of the first `size` bytes."""
    state = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(min(size, 1 << 20)):
            state.update(block)
            size -= len(block)
    return state.hexdigest()


def hash_weights(path: Path, manifest: Manifest) -> str:
    """Return the XXH3-128 of the external data, or else of the file from its first weight to the end of its last."""
    if manifest.external_data:
        start, end = 0, manifest.external_data.size
    else:
        start = min((tensor.offset for tensor in manifest.weights), default=0)
        end = max((tensor.offset + tensor.length for tensor in manifest.weights), default=0)
    state = xxhash.xxh3_128()
    with _weights_path(path, manifest).open("rb") as stream:
        end = min(end, stream.seek(0, os.SEEK_END))
        for offset in range(start - start % _MAPPED_BYTES, end, _MAPPED_BYTES):
            part = mmap.mmap(stream.fileno(), min(_MAPPED_BYTES, end - offset), access=mmap.ACCESS_READ, offset=offset)
            with part, memoryview(part) as view:
                state.update(view[max(start - offset, 0) :])
    return state.hexdigest()


def _weights_path(path: Path, manifest: Manifest) -> Path:
    return path.with_name(manifest.external_data.name) if manifest.external_data else path


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read(path: Path, stream: BinaryIO) -> ModelFile:
    stamp = _stamp(path)
    size = stream.seek(0, os.SEEK_END)
    trailer = _span(stream, max(size - TRAILER_BYTES, 0), size)
    marker = _VERSION.search(trailer)
    if not marker:
        raise ModelFileError(f"{path} is {_identify(_span(stream, 0, HEAD_BYTES))}.")
    version = int(marker[1])
    if version > FORMAT_VERSION:
        raise ModelFileError(
            f"{path} has format version {version}, and this kvport reads up to {FORMAT_VERSION}. Upgrade kvport."
        )
    fields = _FIELDS.fullmatch(trailer)
    if not fields or version < 1:
        raise _damaged(path, "its trailer is unreadable")
    graph_end, start, end = (int(digits, 16) for digits in fields.groups()[:3])
    if not graph_end <= start <= end <= size:
        raise _damaged(path, "bytes are missing")
    if end - start > MAX_MANIFEST_BYTES:
        raise ModelFileError(f"The manifest of {path} is larger than the limit of {MAX_MANIFEST_BYTES >> 20} MiB.")
    text = _span(stream, start, end)
    if hashlib.sha256(_span(stream, 0, graph_end) + text).hexdigest().encode() != fields[4]:
        raise _damaged(path, "the checksum of its graph and manifest does not match")
    return ModelFile(path, version, text, graph_end, fields[5].decode(), stamp)


def _span(stream: BinaryIO, start: int, end: int) -> bytes:
    stream.seek(start)
    return stream.read(end - start)


def _parse(path: Path, text: bytes) -> Manifest:
    from pydantic import ValidationError

    from kvport.format.manifest import Manifest

    try:
        return Manifest.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "manifest"
        raise ModelFileError(f"The manifest of {path} is not valid: {where}: {first['msg']}.") from error


def _check_external_data(path: Path, manifest: Manifest) -> None:
    data = manifest.external_data
    if data is None:
        return
    beside = path.with_name(data.name)
    if not beside.is_file():
        raise ModelFileError(f"{path} keeps its weights in {data.name}, which is not beside it. Copy both files.")
    if beside.stat().st_size != data.size:
        raise _damaged(beside, f"it should hold {data.size:,} bytes")


def _identify(start: bytes) -> str:
    """Say what a file without a trailer is, by its first bytes, and what to do about it."""
    kind = identify(start)
    return kind + _WAYS_OUT[kind] if kind in _WAYS_OUT else "not an ONNX file. Give a file that `kvport export` wrote"


def _damaged(path: Path, how: str) -> ModelFileError:
    return ModelFileError(f"{path} is damaged: {how}. Copy or export it again.")
