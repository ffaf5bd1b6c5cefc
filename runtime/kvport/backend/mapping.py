"""Lets ONNX Runtime map the weights from the file. Given its path, it would parse them, and hold them twice."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvport.format.logits_to_keep import with_logits_to_keep
from kvport.format.model_file import ModelFile
from kvport.format.wire import ENTRY_KEY, ENTRY_VALUE, GRAPH_INITIALIZER, MODEL_GRAPH, bytes_field, number_field

# Field numbers in onnx.proto.
_DIMS, _DATA_TYPE, _NAME, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 8, 13, 14
_EXTERNAL = 1

_MAPPINGS = Path("/proc/self/maps")
_MAP_FIXED, _MADV_HUGEPAGE = 0x10, 14


def mapped_model(file: ModelFile, location: str) -> bytes:
    """Return the graph, with every weight declared as external data at its place in the file named `location`."""
    with file.path.open("rb") as stream:
        graph = with_logits_to_keep(stream.read(file.graph_end))
    tensors = file.record.get("weights", [])
    weights = b"".join(bytes_field(GRAPH_INITIALIZER, _external(tensor, location)) for tensor in tensors)
    return graph + bytes_field(MODEL_GRAPH, weights)


def _external(tensor: dict[str, Any], location: str) -> bytes:
    place = {"location": location, "offset": tensor["offset"], "length": tensor["length"]}
    entries = [
        bytes_field(ENTRY_KEY, key.encode()) + bytes_field(ENTRY_VALUE, str(value).encode())
        for key, value in place.items()
    ]
    numbers = [*((_DIMS, size) for size in tensor["shape"]), (_DATA_TYPE, tensor["type"]), (_DATA_LOCATION, _EXTERNAL)]
    return b"".join(
        [
            bytes_field(_NAME, tensor["name"].encode()),
            *(number_field(number, value) for number, value in numbers),
            *(bytes_field(_EXTERNAL_DATA, entry) for entry in entries),
        ]
    )


@contextmanager
def detached_afterwards(file: ModelFile) -> Iterator[None]:
    """Turn what the block leaves mapped from the file into private copies, at the same addresses.

    ONNX Runtime repacks most weights and lets go of them. It reads the rest from the file for as long as it runs, so
    writing over the file would change them, or kill the process. Giving it copies of all would double its memory.
    Only Linux lists its mappings. Windows refuses to write over a mapped file.
    """
    before = _mappings()
    yield
    name = os.fsencode(file.weights_path.resolve()).replace(b"\n", b"\\012")
    with file.weights_path.open("rb") as stream:
        for line in _mappings() - before:
            span, mode, offset, _, _, *mapped = line.split(maxsplit=5)
            if mapped == [name] and mode.endswith(b"p"):  # ONNX Runtime's are private, and the checksum's shared.
                start, end = (int(address, 16) for address in span.split(b"-"))
                stream.seek(int(offset, 16))
                stream.readinto(_private_pages(start, end - start))


def _mappings() -> set[bytes]:
    return set(_MAPPINGS.read_bytes().split(b"\n")[:-1]) if _MAPPINGS.exists() else set()


def _private_pages(address: int, size: int) -> memoryview:
    """Map fresh pages over these addresses. Python's own mmap cannot choose an address."""
    library = ctypes.CDLL(None)
    call = library.mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    if call(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) != address:
        raise MemoryError
    library.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), _MADV_HUGEPAGE)  # They are quicker to fill.
    return memoryview((ctypes.c_char * size).from_address(address))
