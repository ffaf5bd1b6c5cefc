"""Handles the input that limits the logits to the last positions, in files for other runtimes.

Those runtimes do not take an optional input, and ONNX Runtime warns of an input that has a default value. So there
`logits_to_keep` is a constant 0, which keeps all logits. It is the graph's last field, which kvport swaps for an
input when it loads the file.
"""

from kvport.format.wire import GRAPH_INITIALIZER, MODEL_GRAPH, TENSOR_RAW_DATA, bytes_field, number_field

LOGITS_TO_KEEP = "logits_to_keep"

# Numbers in onnx.proto.
_INT64, _GRAPH_INPUT = 7, 11
_TENSOR_DIMS, _TENSOR_DATA_TYPE, _TENSOR_NAME = 1, 2, 8
_VALUE_NAME, _VALUE_TYPE, _TYPE_TENSOR, _ELEMENT_TYPE, _SHAPE, _DIM, _DIM_VALUE = 1, 2, 1, 1, 2, 1, 1

_TENSOR = (
    number_field(_TENSOR_DIMS, 1)
    + number_field(_TENSOR_DATA_TYPE, _INT64)
    + bytes_field(_TENSOR_NAME, LOGITS_TO_KEEP.encode())
    + bytes_field(TENSOR_RAW_DATA, bytes(8))
)
_TYPE = number_field(_ELEMENT_TYPE, _INT64) + bytes_field(_SHAPE, bytes_field(_DIM, number_field(_DIM_VALUE, 1)))
_VALUE = bytes_field(_VALUE_NAME, LOGITS_TO_KEEP.encode()) + bytes_field(_VALUE_TYPE, bytes_field(_TYPE_TENSOR, _TYPE))

KEEP_ALL = bytes_field(MODEL_GRAPH, bytes_field(GRAPH_INITIALIZER, _TENSOR))
"""The constant, as bytes to append to a serialized model."""
_AS_INPUT = bytes_field(MODEL_GRAPH, bytes_field(_GRAPH_INPUT, _VALUE))


def with_logits_to_keep(model: bytes) -> bytes:
    """Return a serialized model in which `logits_to_keep` is an input."""
    return model.removesuffix(KEEP_ALL) + _AS_INPUT if model.endswith(KEEP_ALL) else model
