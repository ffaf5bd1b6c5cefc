"""Writes the layout that `kvport.format.model_file` reads, one tensor at a time."""

import os
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import BinaryIO

import onnx
import torch
from torch import Tensor

from kvport.format.logits_to_keep import KEEP_ALL
from kvport.format.manifest import ExternalData, Manifest, StoredTensor
from kvport.format.model_file import digest
from kvport.format.sealing import seal
from kvport.format.wire import GRAPH_INITIALIZER, MODEL_GRAPH, TENSOR_RAW_DATA, field_header
from kvport_exporter.onnx.builder import onnx_type
from kvport_exporter.onnx.model import Lowered

PROTOBUF_LIMIT = (1 << 31) - 1
_SMALL = 1024  # Tensors up to this many bytes, shapes and axes among them, stay with the graph and under its checksum.
_CACHE_LINE = 64
_OVERHEAD, _SPARE = 512, 1 << 16  # For each tensor's header and its entries in the manifest, and for later findings.
_PAGE = 1 << 16  # External tensors start where every system can map them.


@dataclass(frozen=True)
class Draft:
    """A file with its graph and weights. The manifest can be written again as more becomes known."""

    path: Path
    graph: bytes
    weights_end: int
    weights: list[StoredTensor]
    external_data: ExternalData | None

    def seal(self, manifest: Manifest) -> None:
        """Write the manifest. Checksums read all weights, so they wait for the self-test, which ends an export."""
        external, finished = self.external_data, manifest.self_test is not None
        if external and finished:
            external = external.model_copy(update={"sha256": digest(_beside(self.path), external.size)})
        stored = manifest.model_copy(update={"weights": self.weights, "external_data": external})
        seal(self.path, len(self.graph), self.weights_end, stored, checksums=finished)

    def remove(self) -> None:
        """Delete the file and any data file beside it."""
        for path in (self.path, _beside(self.path)):
            path.unlink(missing_ok=True)


def _beside(path: Path) -> Path:
    return path.with_name(f"{path.name}_data")


def write(lowered: Lowered, path: Path, manifest_bytes: int) -> Draft:
    """Write the graph and the weights. These go to a file beside it if the whole would pass protobuf's limit."""
    model = onnx.ModelProto()
    model.CopyFrom(lowered.model)
    large = [name for name, size in lowered.sizes.items() if size > _SMALL]
    model.graph.initializer.extend(
        _small(name, lowered.initializers[name]()) for name in lowered.sizes if lowered.sizes[name] <= _SMALL
    )
    beside, external = _beside(path), None
    for stale in (path, beside):
        stale.unlink(missing_ok=True)
    weight_bytes = sum(lowered.sizes[name] + _OVERHEAD for name in large)
    if model.ByteSize() + weight_bytes + manifest_bytes + _SPARE > PROTOBUF_LIMIT:
        external = _write_beside(lowered, large, beside, model)
    graph = model.SerializeToString() + (b"" if lowered.declares_logits_to_keep else KEEP_ALL)
    with path.open("wb") as stream:
        stream.write(graph)
        weights = [] if external else [_append(stream, name, lowered.initializers[name]()) for name in large]
        return Draft(path, graph, stream.tell(), weights, external)


def _bytes(tensor: Tensor) -> memoryview:
    known_to_numpy = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
    return known_to_numpy.contiguous().numpy().data


def _small(name: str, tensor: Tensor) -> onnx.TensorProto:
    return onnx.TensorProto(
        name=name, dims=tensor.shape, data_type=onnx_type(tensor.dtype), raw_data=bytes(_bytes(tensor))
    )


def _append(stream: BinaryIO, name: str, array: Tensor) -> StoredTensor:
    """Append a weight as one more initializer of the graph, whose doc string is the padding that aligns its data."""
    kind = onnx_type(array.dtype)
    for padding in count():
        tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=kind, doc_string=" " * padding)
        header = tensor.SerializeToString() + field_header(TENSOR_RAW_DATA, array.nbytes)
        for enclosing in (GRAPH_INITIALIZER, MODEL_GRAPH):
            header = field_header(enclosing, len(header) + array.nbytes) + header
        if not (offset := stream.tell() + len(header)) % _CACHE_LINE:
            break
    stream.write(header)
    stream.write(_bytes(array))
    return StoredTensor(name=name, type=kind, shape=list(array.shape), offset=offset, length=array.nbytes)


def _write_beside(lowered: Lowered, names: list[str], path: Path, model: onnx.ModelProto) -> ExternalData:
    with path.open("wb") as stream:
        for name in names:
            array = lowered.initializers[name]()
            offset = stream.seek(-stream.tell() % _PAGE, os.SEEK_CUR)
            stream.write(_bytes(array))
            kind = onnx_type(array.dtype)
            tensor = model.graph.initializer.add(
                name=name, dims=array.shape, data_type=kind, data_location=onnx.TensorProto.EXTERNAL
            )
            for key, value in {"location": path.name, "offset": offset, "length": array.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
        size = stream.tell()
    return ExternalData(name=path.name, size=size, sha256="0" * 64)
