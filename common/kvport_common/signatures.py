"""Tells a file's type by its first bytes, whatever its name."""

import os
import re
from enum import StrEnum

HEAD_BYTES = 512
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
"""Files with these suffixes are looked for in a folder, and a missing one is not taken for a name on the hub."""


class FileType(StrEnum):
    """A type of file. Its value completes the sentence "This file is ..."."""

    EMPTY = "empty"
    LFS_POINTER = "a Git LFS pointer"
    SAFETENSORS = "a safetensors file"
    ONNX = "an ONNX model"
    GGUF = "a GGUF file"
    TORCH = "a PyTorch checkpoint"
    LEGACY_TORCH = "a PyTorch checkpoint in the legacy format"
    PICKLE = "a pickle"
    ZIP = "a zip archive"
    GZIP = "a gzip archive"
    COMPRESSED = "a compressed archive"
    TAR = "a tar archive"
    HDF5 = "an HDF5 file"
    NUMPY = "a NumPy array"
    IMAGE = "an image"
    PDF = "a PDF document"
    HTML = "an HTML page"
    JSON = "a JSON file"
    TEXT = "a text file"
    UNKNOWN = "of an unknown format"


_BOM = rb"(\xef\xbb\xbf)?"
# The first match counts. A safetensors file starts with its header's length, whose low bytes can spell any signature.
_SIGNATURES = {
    FileType.EMPTY: rb"\Z",
    FileType.SAFETENSORS: rb".{4}\0{4}\{",
    FileType.LFS_POINTER: _BOM + rb"version https://git-lfs",
    FileType.ONNX: rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]",
    FileType.GGUF: rb"GGUF",
    FileType.TORCH: rb"PK\x03\x04.{26}[^/]*/(data\.pkl|\.?data/|\.format_version|version|byteorder)",
    FileType.LEGACY_TORCH: rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19",
    FileType.PICKLE: rb"\x80[\x02-\x05]",
    FileType.ZIP: rb"PK[\x03\x05\x07]",
    FileType.GZIP: rb"\x1f\x8b",
    FileType.COMPRESSED: rb"BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!",
    FileType.TAR: rb".{257}ustar",
    FileType.HDF5: rb"\x89HDF",
    FileType.NUMPY: rb"\x93NUMPY",
    FileType.IMAGE: rb"\x89PNG|\xff\xd8\xff|GIF8",
    FileType.PDF: rb"%PDF",
    FileType.HTML: _BOM + rb"\s*<(?i:!doctype|html|\?xml)",
    FileType.JSON: _BOM + rb'\s*[{\[]\s*["{\[}\]\d]',
    FileType.TEXT: rb"[^\x00-\x08\x0e-\x1f]+\Z",
}


def identify(head: bytes) -> FileType:
    """Return the type of the file whose first `HEAD_BYTES` are `head`."""
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, head, re.DOTALL)), FileType.UNKNOWN)


def file_type(path: str | os.PathLike[str]) -> FileType:
    """Return the type of the file at `path`. Raises OSError if it cannot be read."""
    with open(path, "rb") as stream:
        return identify(stream.read(HEAD_BYTES))
