"""Letting ONNX Runtime map the weights from the file. Given its path, it would parse them, and hold them twice."""

from kvport.format.manifest import StoredTensor
from kvport.format.model_file import ModelFile
from kvport.format.wire import GRAPH_INITIALIZER, MODEL_GRAPH, bytes_field, number_field

# Field numbers in onnx.proto.
_DIMS, _DATA_TYPE, _NAME, _EXTERNAL_DATA, _DATA_LOCATION, _KEY, _VALUE = 1, 2, 8, 13, 14, 1, 2
_EXTERNAL = 1


def mapped_model(file: ModelFile, location: str) -> bytes:
    """The graph, with every weight declared as external data at its place in the file named `location`."""
    with file.path.open("rb") as stream:
        graph = stream.read(file.graph_end)
    weights = b"".join(bytes_field(GRAPH_INITIALIZER, _external(tensor, location)) for tensor in file.manifest.weights)
    return graph + bytes_field(MODEL_GRAPH, weights)


def _external(tensor: StoredTensor, location: str) -> bytes:
    place = {"location": location, "offset": tensor.offset, "length": tensor.length}
    entries = [
        bytes_field(_KEY, key.encode()) + bytes_field(_VALUE, str(value).encode()) for key, value in place.items()
    ]
    numbers = [*((_DIMS, size) for size in tensor.shape), (_DATA_TYPE, tensor.type), (_DATA_LOCATION, _EXTERNAL)]
    return b"".join(
        [
            bytes_field(_NAME, tensor.name.encode()),
            *(number_field(number, value) for number, value in numbers),
            *(bytes_field(_EXTERNAL_DATA, entry) for entry in entries),
        ]
    )
