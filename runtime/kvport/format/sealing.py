"""Writes the end of a file: its manifest, and the trailer with its checksums."""

import hashlib
import os
from pathlib import Path

from kvport.format import model_file
from kvport.format.manifest import Manifest
from kvport.format.model_file import MANIFEST_KEY, TRAILER, TRAILER_KEY, UNHASHED_BYTES, digest, hash_weights
from kvport.format.wire import ENTRY_KEY, ENTRY_VALUE, MODEL_METADATA, bytes_field
from kvport_common.errors import KvportError


def seal(path: Path, graph_end: int, weights_end: int, manifest: Manifest, checksums: bool = True) -> None:
    """Write the manifest and the trailer, in place of all that follows the weights.

    The checksums vouch for the weights as they are, so check any that were copied first.
    """
    weights_hash = hash_weights(path, manifest) if checksums else None
    text = manifest.model_copy(update={"weights_hash": weights_hash}).model_dump_json().encode()
    if len(text) > (limit := model_file.MAX_MANIFEST_BYTES):
        raise KvportError(f"The manifest, with its tokenizer, is past the limit of {limit >> 20} MiB.")
    entry = _metadata(MANIFEST_KEY, text)
    end = weights_end + len(entry)
    with path.open("r+b") as stream:
        structure = hashlib.sha256(stream.read(graph_end) + text).hexdigest()
        fields = {"graph_end": graph_end, "manifest_start": end - len(text), "manifest_end": end}
        trailer = TRAILER.format(**fields, structure=structure, whole="0" * 64, version=model_file.FORMAT_VERSION)
        stream.truncate(weights_end)
        stream.seek(0, os.SEEK_END)
        stream.write(entry + _metadata(TRAILER_KEY, trailer.encode()))
        stream.flush()
        if checksums:
            hashed = stream.seek(-UNHASHED_BYTES, os.SEEK_END)
            stream.write(digest(path, hashed).encode())


def _metadata(key: str, value: bytes) -> bytes:
    return bytes_field(MODEL_METADATA, bytes_field(ENTRY_KEY, key.encode()) + bytes_field(ENTRY_VALUE, value))
