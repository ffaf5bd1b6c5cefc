"""Writing the layout that `kvport.model_file` reads, one tensor at a time."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import numpy_helper

from kvport.manifest import ExternalData, Manifest
from kvport.model_file import (
    FORMAT_VERSION,
    MANIFEST_KEY,
    MAX_MANIFEST_BYTES,
    TRAILER,
    TRAILER_KEY,
    UNHASHED_BYTES,
    digest,
)
from kvport_exporter.errors import ExportError
from kvport_exporter.lower.model import Lowered

PROTOBUF_LIMIT = (1 << 31) - 1
_SMALL = 1024  # Tensors up to this many bytes, shapes and axes among them, stay with the graph and under its checksum.
_PAGE = 1 << 16  # External tensors start where every system can map them.


@dataclass(frozen=True)
class Draft:
    """A file with its graph and weights. The manifest can be written again as more becomes known."""

    path: Path
    graph: bytes
    weights_end: int
    external_data: ExternalData | None

    def seal(self, manifest: Manifest) -> None:
        text = manifest.model_copy(update={"external_data": self.external_data}).model_dump_json()
        entry, encoded = _metadata(MANIFEST_KEY, text), text.encode()
        if len(encoded) > MAX_MANIFEST_BYTES:
            raise ExportError(f"The manifest, with its tokenizer, is past the limit of {MAX_MANIFEST_BYTES >> 20} MiB.")
        end = self.weights_end + len(entry)
        structure = hashlib.sha256(self.graph + encoded).hexdigest()
        fields = {"graph_end": len(self.graph), "manifest_start": end - len(encoded), "manifest_end": end}
        trailer = TRAILER.format(**fields, structure=structure, whole="0" * 64, version=FORMAT_VERSION)
        with self.path.open("r+b") as stream:
            stream.truncate(self.weights_end)
            stream.seek(0, os.SEEK_END)
            stream.write(entry + _metadata(TRAILER_KEY, trailer))
            stream.flush()
            hashed = stream.seek(-UNHASHED_BYTES, os.SEEK_END)
            stream.write(digest(self.path, hashed).encode())


def write(lowered: Lowered, path: Path, manifest_bytes: int) -> Draft:
    model = onnx.ModelProto()
    model.CopyFrom(lowered.model)
    large = [name for name, size in lowered.sizes.items() if size > _SMALL]
    model.graph.initializer.extend(_tensor(lowered, name) for name, size in lowered.sizes.items() if size <= _SMALL)
    external = None
    if (
        model.ByteSize() + sum(lowered.sizes[name] + 128 for name in large) + manifest_bytes + (1 << 20)
        > PROTOBUF_LIMIT
    ):
        external = _write_beside(lowered, large, path.with_name(f"{path.name}_data"), model)
    graph = model.SerializeToString()
    with path.open("wb") as stream:
        stream.write(graph)
        for name in [] if external else large:
            _append(stream, _tensor(lowered, name))
        return Draft(path, graph, stream.tell(), external)


def _tensor(lowered: Lowered, name: str) -> onnx.TensorProto:
    return numpy_helper.from_array(lowered.initializers[name]().contiguous().numpy(), name)


def _append(stream: BinaryIO, tensor: onnx.TensorProto) -> None:
    stream.write(onnx.ModelProto(graph=onnx.GraphProto(initializer=[tensor])).SerializeToString())


def _write_beside(lowered: Lowered, names: list[str], path: Path, model: onnx.ModelProto) -> ExternalData:
    with path.open("wb") as stream:
        for name in names:
            array = lowered.initializers[name]().contiguous().numpy()
            offset = stream.seek(-stream.tell() % _PAGE, os.SEEK_CUR)
            stream.write(array.data)
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = model.graph.initializer.add(
                name=name, dims=array.shape, data_type=kind, data_location=onnx.TensorProto.EXTERNAL
            )
            for key, value in {"location": path.name, "offset": offset, "length": array.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
        size = stream.tell()
    return ExternalData(name=path.name, size=size, sha256=digest(path, size))


def _metadata(key: str, value: str) -> bytes:
    return onnx.ModelProto(metadata_props=[onnx.StringStringEntryProto(key=key, value=value)]).SerializeToString()
