"""Letting ONNX Runtime map the weights from the file. Given its path, it would parse them, and hold them twice."""

from kvport.format.manifest import StoredTensor
from kvport.format.model_file import ModelFile

# Field numbers in onnx.proto.
MODEL_GRAPH, GRAPH_INITIALIZER, TENSOR_RAW_DATA = 7, 5, 9
_DIMS, _DATA_TYPE, _NAME, _EXTERNAL_DATA, _DATA_LOCATION, _KEY, _VALUE = 1, 2, 8, 13, 14, 1, 2
_EXTERNAL = 1


def mapped_model(file: ModelFile, location: str) -> bytes:
    """The graph, with every weight declared as external data at its place in the file named `location`."""
    with file.path.open("rb") as stream:
        graph = stream.read(file.graph_end)
    weights = b"".join(_field(GRAPH_INITIALIZER, _external(tensor, location)) for tensor in file.manifest.weights)
    return graph + _field(MODEL_GRAPH, weights)


def field_header(number: int, length: int) -> bytes:
    return _varint(number << 3 | 2) + _varint(length)


def _external(tensor: StoredTensor, location: str) -> bytes:
    place = {"location": location, "offset": tensor.offset, "length": tensor.length}
    entries = [_field(_KEY, key.encode()) + _field(_VALUE, str(value).encode()) for key, value in place.items()]
    numbers = [*((_DIMS, size) for size in tensor.shape), (_DATA_TYPE, tensor.type), (_DATA_LOCATION, _EXTERNAL)]
    return b"".join(
        [
            _field(_NAME, tensor.name.encode()),
            *(_varint(number << 3) + _varint(value) for number, value in numbers),
            *(_field(_EXTERNAL_DATA, entry) for entry in entries),
        ]
    )


def _field(number: int, contents: bytes) -> bytes:
    return field_header(number, len(contents)) + contents


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
