"""Tells a file's format by its content, and reads it.

To add a format, give it a `FileType`, a signature and a suffix in `kvport_common.signatures`, and a reader in
`_READERS`. All that follows works on the dict that the reader returns.
"""

import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import yaml

from kvport_common.errors import KvportError, explained
from kvport_common.signatures import FileType, file_type
from kvport_models.checkpoints.distributed import METADATA, read_distributed
from kvport_models.checkpoints.limits import MAX_JSON_BYTES
from kvport_models.checkpoints.torch_file import Checksums, read_legacy, read_zip
from kvport_models.checkpoints.values import Opaque, Restorer

_GIVE_A_CHECKPOINT = "Give a file written by torch.save, a .safetensors file or a transformers folder."
_COPY_AGAIN = "Copy or download it again."
_UNPACK = "Unpack it first."
_GIVE_THE_ORIGINAL = "Give the checkpoint that it was made from."
_WAYS_OUT = {
    FileType.EMPTY: _COPY_AGAIN,
    FileType.LFS_POINTER: "Fetch the file that it stands for with `git lfs pull`.",
    FileType.GGUF: _GIVE_THE_ORIGINAL,
    FileType.ONNX: _GIVE_THE_ORIGINAL,
    FileType.GZIP: _UNPACK,
    FileType.COMPRESSED: _UNPACK,
    FileType.TAR: _UNPACK,
    FileType.HTML: f"A download may have failed. {_COPY_AGAIN}",
}


class _Yaml(yaml.SafeLoader):
    """Reads 1e-5 as a number, as YAML 1.2 does, and a tagged Python object as its plain contents."""


def _untagged(loader: _Yaml, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node)
    return loader.construct_sequence(node) if isinstance(node, yaml.SequenceNode) else node.value or Opaque(tag)


_Yaml.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d[\d_.]*[eE][-+]?\d+$"), list("-+0123456789"))
_Yaml.add_multi_constructor("tag:yaml.org,2002:python/", _untagged)


def read_file(path: Path, checksums: Checksums | None = None) -> Any:
    """Return what a checkpoint file holds, as tensors and plain values. `checksums` collects its tensors' CRCs."""
    checksums = checksums or Checksums()
    if path.name.lower().endswith(".index.json"):
        return _read_shards(path, checksums)
    kind = _type_of(path)
    with explained(f"{path} is a truncated or damaged checkpoint", _COPY_AGAIN):
        if path.name == METADATA:
            return read_distributed(path)
        if kind in _READERS:
            return _READERS[kind](path, checksums)
    raise _wrong_type(path, kind)


def _wrong_type(path: Path, kind: FileType) -> KvportError:
    if kind in _WAYS_OUT:
        return KvportError(f"{path} is {kind}. {_WAYS_OUT[kind]}")
    return KvportError(f"{path} is {kind}, not a PyTorch checkpoint. {_GIVE_A_CHECKPOINT}")


def read_settings(path: Path) -> dict[str, Any]:
    """Return the mapping in a JSON file or, if its suffix says so, a YAML file."""
    if _type_of(path) is FileType.LFS_POINTER:
        raise _wrong_type(path, FileType.LFS_POINTER)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise KvportError(f"{path} is past the limit of {MAX_JSON_BYTES >> 20} MB for a settings file.")
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    with explained(f"{path} is not valid {'YAML' if is_yaml else 'JSON'}", "Correct it, and save it as UTF-8."):
        text = path.read_text(encoding="utf-8-sig")
        value = yaml.load(text, _Yaml) if is_yaml else json.loads(text)
    if not isinstance(value, dict):
        raise KvportError(
            f"{path} must hold one {'YAML mapping' if is_yaml else 'JSON object'}, with a key for each setting."
        )
    return Restorer().restore(value)


def _type_of(path: Path) -> FileType:
    if not path.is_file():
        raise KvportError(f"There is no file {path}. Check the path.")
    with explained(f"{path} cannot be read"):
        return file_type(path)


def _read_archive(path: Path, checksums: Checksums) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    inner = {name.partition("/")[2] for name in names}
    if "constants.pkl" in inner:
        raise KvportError(f"{path} is a TorchScript archive, which holds code. Save the model's state_dict() instead.")
    if names and all(name.endswith(".npy") for name in names):
        raise KvportError(f"{path} is a NumPy .npz archive. {_GIVE_A_CHECKPOINT}")
    if "data.pkl" not in inner:
        raise KvportError(f"{path} is a zip archive, but not one that torch.save wrote. {_UNPACK}")
    return read_zip(path, checksums)


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, framework="pt") as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}


_READERS: dict[FileType, Callable[[Path, Checksums], Any]] = {
    FileType.TORCH: _read_archive,
    FileType.ZIP: _read_archive,
    FileType.LEGACY_TORCH: lambda path, _: read_legacy(path),
    FileType.SAFETENSORS: lambda path, _: _read_safetensors(path),
}
"""Each reader returns a state dict, or nested dicts that hold one beside plain values, and runs nothing in the file."""


def _read_shards(index: Path, checksums: Checksums) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for name in shard_names(index):
        with explained(f"{index.parent / name} is not a shard of weights"):
            tensors.update(read_file(index.parent / name, checksums))
    return tensors


def shard_names(index: Path) -> list[str]:
    """Return the names of the files beside `index` over which it spreads the weights."""
    with explained(f"{index} is not an index of shards", _COPY_AGAIN):
        names = sorted(set(read_settings(index)["weight_map"].values()))
        if any(Path(name).name != name or name.endswith(".json") for name in names):
            raise KvportError(f"{index} names something other than weights files beside it. {_COPY_AGAIN}")
    return names
