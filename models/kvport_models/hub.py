"""Downloads from the Hugging Face hub, one needed file at a time."""

import re
from pathlib import Path

from kvport_models.errors import LoadError, explained
from kvport_models.reading.formats import shard_names

WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SHORT_NAMES = {name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")}
_WAY_OUT = "Check the name and the network; a private or gated model needs `hf auth login`."


def name_of(source: str | Path) -> str | None:
    """The hub name that `source` can be. A missing path inside a folder that exists is a mistake, not a name."""
    name = _SHORT_NAMES.get(str(source), str(source))
    if str(source) in _SHORT_NAMES or (re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not Path(name).parent.exists()):
        return name
    return None


def download_config(name: str) -> Path:
    """The local folder that now holds the model's config.json, and its generation config if it has one."""
    config = _download(name, "config.json")
    if config is None:
        raise LoadError(f"{name} is no file or folder, and the hub gives no config.json under that name. {_WAY_OUT}")
    _download(name, "generation_config.json")
    return config.parent


def download_weights(name: str) -> Path:
    """The local weights file, or the index of its shards, beside the model's config."""
    download_config(name)
    for filename in WEIGHTS_FILES:
        if path := _download(name, filename):
            for shard in shard_names(path) if path.suffix == ".json" else ():
                _download(name, shard)
            return path
    raise LoadError(f"The hub gives no model.safetensors or pytorch_model.bin for {name}. {_WAY_OUT}")


def _download(name: str, filename: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    with explained(f"{name} is no file or folder, and its {filename} cannot be downloaded from the hub", _WAY_OUT):
        try:
            return Path(hf_hub_download(name, filename))
        except errors.EntryNotFoundError:
            return None
