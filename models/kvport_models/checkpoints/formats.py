"""Tells what a file is by its content, and reads it."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any

import safetensors
import yaml

from kvport_models.checkpoints.distributed import METADATA, read_distributed
from kvport_models.checkpoints.limits import MAX_JSON_BYTES
from kvport_models.checkpoints.torch_file import Checksums, read_legacy, read_zip
from kvport_models.checkpoints.values import Opaque, Restorer
from kvport_models.errors import LoadError, explained

_GIVE_A_CHECKPOINT = "Give a file written by torch.save, a .safetensors file or a transformers folder."
_COPY_AGAIN = "Copy or download it again."
_UNPACK = "Unpack it first."
_LFS = "a Git LFS pointer, not the file that it stands for", "Fetch the file with `git lfs pull`."
_LFS_START = rb"(\xef\xbb\xbf)?version https://git-lfs"
_LEGACY_START = rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_FOREIGN = {
    rb"\Z": ("empty", _COPY_AGAIN),
    _LFS_START: _LFS,
    rb"GGUF": ("a GGUF file", "Give the checkpoint that it was made from."),
    rb"\x08[\x01-\x20][\x12\x3a\x42]": ("an ONNX model", "Give the checkpoint that it was made from."),
    rb"\x1f\x8b": ("a gzip archive", _UNPACK),
    rb"BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": ("a compressed archive", _UNPACK),
    rb".{257}ustar": ("a tar archive", _UNPACK),
    rb"\x89HDF": ("an HDF5 file", _GIVE_A_CHECKPOINT),
    rb"\x93NUMPY": ("a NumPy array", _GIVE_A_CHECKPOINT),
    rb"\x89PNG|\xff\xd8\xff|GIF8": ("an image", _GIVE_A_CHECKPOINT),
    rb"%PDF": ("a PDF document", _GIVE_A_CHECKPOINT),
    rb"\x80[\x02-\x05]": ("a plain pickle, not a PyTorch checkpoint", _GIVE_A_CHECKPOINT),
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html)": ("an HTML page, perhaps from a failed download", _COPY_AGAIN),
    rb'(\xef\xbb\xbf)?\s*[{\[]\s*["{\[}\]\d]': ("a JSON file", _GIVE_A_CHECKPOINT),
    rb"[^\x00-\x08\x0e-\x1f]+\Z": ("a text file", _GIVE_A_CHECKPOINT),
    rb"": ("of an unknown format, not a PyTorch checkpoint", _GIVE_A_CHECKPOINT),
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
    """What was saved in a checkpoint file, as tensors and plain values. `checksums` collects those of its tensors."""
    checksums = checksums or Checksums()
    if path.name.lower().endswith(".index.json"):
        return _read_shards(path, checksums)
    head = _head(path)
    with explained(f"{path} is a truncated or damaged checkpoint", _COPY_AGAIN):
        if path.name == METADATA:
            return read_distributed(path)
        if head.startswith(b"PK"):
            _check_archive(path)
            return read_zip(path, checksums)
        if re.match(_LEGACY_START, head, re.DOTALL):
            return read_legacy(path)
        if re.match(rb".{4}\0{4}\{", head, re.DOTALL):
            return _read_safetensors(path)
    kind, way_out = next(found for start, found in _FOREIGN.items() if re.match(start, head, re.DOTALL))
    raise LoadError(f"{path} is {kind}. {way_out}")


def read_settings(path: Path) -> dict[str, Any]:
    """The mapping in a JSON file or, if its suffix says so, a YAML file."""
    if re.match(_LFS_START, _head(path)):
        raise LoadError(f"{path} is {_LFS[0]}. {_LFS[1]}")
    if path.stat().st_size > MAX_JSON_BYTES:
        raise LoadError(f"{path} is past the limit of {MAX_JSON_BYTES >> 20} MB for a settings file.")
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    with explained(f"{path} is not valid {'YAML' if is_yaml else 'JSON'}", "Correct it, and save it as UTF-8."):
        text = path.read_text(encoding="utf-8-sig")
        value = yaml.load(text, _Yaml) if is_yaml else json.loads(text)
    if not isinstance(value, dict):
        raise LoadError(
            f"{path} must hold one {'YAML mapping' if is_yaml else 'JSON object'}, with a key for each setting."
        )
    return Restorer().restore(value)


def _head(path: Path) -> bytes:
    if not path.is_file():
        raise LoadError(f"There is no file {path}. Check the path.")
    with explained(f"{path} cannot be read"), path.open("rb") as file:
        return file.read(512)


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    inner = {name.partition("/")[2] for name in names}
    if "constants.pkl" in inner:
        raise LoadError(f"{path} is a TorchScript archive, which holds code. Save the model's state_dict() instead.")
    if names and all(name.endswith(".npy") for name in names):
        raise LoadError(f"{path} is a NumPy .npz archive. {_GIVE_A_CHECKPOINT}")
    if "data.pkl" not in inner:
        raise LoadError(f"{path} is a zip archive, but not one that torch.save wrote. {_UNPACK}")


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, framework="pt") as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}


def _read_shards(index: Path, checksums: Checksums) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for name in shard_names(index):
        with explained(f"{index.parent / name} is not a shard of weights"):
            tensors.update(read_file(index.parent / name, checksums))
    return tensors


def shard_names(index: Path) -> list[str]:
    """The files beside `index` over which it spreads the weights."""
    with explained(f"{index} is not an index of shards", _COPY_AGAIN):
        names = sorted(set(read_settings(index)["weight_map"].values()))
        if any(Path(name).name != name or name.endswith(".json") for name in names):
            raise LoadError(f"{index} names something other than weights files beside it. {_COPY_AGAIN}")
    return names
