"""Reads the two containers that `torch.save` writes.

`torch.load` is no help here. Its safe mode refuses a file that holds any unknown object, and with another unpickler
it still hands TorchScript archives to `torch.jit.load`. Tensors are views of the mapped file, so those that
nobody uses, such as the optimizer's, are never read.
"""

import io
import mmap
import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import IO, Any, cast

import torch
from torch import Tensor

from kvport_common.errors import KvportError
from kvport_models.checkpoints.limits import MAX_INFLATION
from kvport_models.checkpoints.unpickler import Pickled, Unpickler
from kvport_models.checkpoints.values import Restorer

_STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "UntypedStorage": torch.uint8,
}


class Checksums:
    """The CRC of each storage that was read, to be checked only for the tensors that are used."""

    def __init__(self) -> None:
        self._storages: dict[int, tuple[Path, memoryview, int]] = {}

    def add(self, path: Path, data: memoryview, crc: int) -> None:
        """Remember the CRC that the archive states for a storage's bytes."""
        if crc and len(data):  # torch.save can be told to write no checksums.
            self._storages[torch.frombuffer(data, dtype=torch.uint8).data_ptr()] = (path, data, crc)

    def verify(self, tensors: Mapping[str, Tensor]) -> None:
        """Refuse any of these tensors whose storage fails its CRC."""
        for name, tensor in tensors.items():
            path, data, crc = self._storages.pop(tensor.untyped_storage().data_ptr(), (None, b"", 0))
            if zlib.crc32(data) != crc:
                raise KvportError(f"{path} is damaged: the bytes of {name} fail their checksum. Copy or save it again.")


def read_zip(path: Path, checksums: Checksums) -> Any:
    """Return the object in a file of today's format: a zip archive of one pickle and the storages."""
    with zipfile.ZipFile(path) as archive:
        return _read_archive(archive, _mapped(path), path, checksums)


def read_saved_bytes(data: bytearray, path: Path) -> Any:
    """Return the object in a zip archive that is only a part of the file at `path`."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        value = _read_archive(archive, data, path, checksums := Checksums())
    checksums.verify({"a tensor": value} if isinstance(value, Tensor) else {})
    return value


def _read_archive(archive: zipfile.ZipFile, data: mmap.mmap | bytearray, path: Path, checksums: Checksums) -> Any:
    entries = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if sum(info.file_size for info in archive.infolist()) > MAX_INFLATION * len(data):
        raise KvportError(f"{path} unpacks past the limit of {MAX_INFLATION} times its size. Save it uncompressed.")

    @cache
    def read(name: str) -> memoryview:
        checksums.add(path, contents := _entry(archive, data, entries[name]), entries[name].CRC)
        return contents

    if "byteorder" in entries and read("byteorder") != b"little":
        raise KvportError(f"{path} is not in little-endian byte order. Load and save it again with PyTorch.")
    pickled = read("data.pkl")
    if entries["data.pkl"].CRC not in (0, zlib.crc32(pickled)):
        raise ValueError("its table of contents fails its checksum")
    return _restored(Unpickler(io.BytesIO(pickled)).load(), lambda key: read(f"data/{key}"))


def read_legacy(path: Path) -> Any:
    """Return the object in a file from before PyTorch 1.6: five pickles, then each storage after its length."""
    data = _mapped(path)
    readers = [Unpickler(cast(IO[bytes], data)) for _ in range(5)]
    _magic, _version, _system, record, keys = (reader.load() for reader in readers)
    dtypes = {key: dtype for key, dtype, _ in map(_described, readers[3].storages)}
    storages, start = {}, data.tell()
    for key in keys:
        end = start + 8 + struct.unpack_from("<Q", data, start)[0] * dtypes[key].itemsize
        storages[key], start = memoryview(data)[start + 8 : end], end
    return _restored(record, storages.__getitem__)


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _entry(archive: zipfile.ZipFile, data: mmap.mmap | bytearray, info: zipfile.ZipInfo) -> memoryview:
    if info.compress_type != zipfile.ZIP_STORED:
        with archive.open(info) as file:
            return memoryview(bytearray(file.read(info.file_size)))
    signature, name_length, extra_length = struct.unpack_from("<4s22xHH", data, info.header_offset)
    if signature != b"PK\x03\x04":
        raise ValueError(f"the entry {info.filename} is not where the archive says")
    start = info.header_offset + 30 + name_length + extra_length
    return memoryview(data)[start : start + info.file_size]


def _described(storage: Pickled) -> tuple[str, torch.dtype, int]:
    kind, key, _device, count, *_ = storage.args or ()
    name = kind.name.rpartition(".")[2]
    if name not in _STORAGE_TYPES:
        raise KvportError(f"The checkpoint holds tensors of type {name}, which is not supported. Save float weights.")
    return key, _STORAGE_TYPES[name], int(count)


def _restored(record: Any, read: Callable[[str], memoryview]) -> Any:
    def flat(storage: Pickled) -> Tensor:
        key, dtype, count = _described(storage)
        data = read(key)
        if len(data) != count * dtype.itemsize:
            raise ValueError(f"storage {key} has {len(data):,} bytes instead of {count * dtype.itemsize:,}")
        return torch.frombuffer(data, dtype=dtype) if count else torch.empty(0, dtype=dtype)

    return Restorer(flat).restore(record)
