"""Implements the few pieces of protobuf's wire format that writing a file needs."""

# Field numbers in onnx.proto.
MODEL_GRAPH, MODEL_METADATA, GRAPH_INITIALIZER, TENSOR_RAW_DATA, ENTRY_KEY, ENTRY_VALUE = 7, 14, 5, 9, 1, 2


def field_header(number: int, length: int) -> bytes:
    """Encode what goes before a string or a message of `length` bytes."""
    return _varint(number << 3 | 2) + _varint(length)


def bytes_field(number: int, contents: bytes) -> bytes:
    """Encode a field that holds a string or a message."""
    return field_header(number, len(contents)) + contents


def number_field(number: int, value: int) -> bytes:
    """Encode a field that holds an integer from 0."""
    return _varint(number << 3) + _varint(value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
