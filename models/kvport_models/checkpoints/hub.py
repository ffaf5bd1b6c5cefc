"""Chooses which files of a hub repository a model needs."""

from pathlib import Path

from kvport_common.errors import KvportError
from kvport_common.hub import CHECK_THE_NAME, HubRepository, is_hub_name
from kvport_models.checkpoints.formats import shard_names

WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
_MODULES = "modules.json"
_OTHER_SETTINGS = ("generation_config.json", _MODULES)
_SHORT_NAMES = {name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")}
_SHORT_NAMES["distilgpt2"] = "distilbert/distilgpt2"
_NO_GGUF = "Check the name. GGUF files are not exported: name the model that they were made from."


def name_of(source: str | Path) -> str | None:
    """Return the hub name that `source` stands for, or None if it cannot be one."""
    return _SHORT_NAMES.get(str(source), str(source) if is_hub_name(str(source)) else None)


class Repository(HubRepository):
    """A repository that holds a transformers model or an adapter."""

    @property
    def keywords(self) -> dict[str, str]:
        """The revision and the subfolder, as transformers' `from_pretrained` takes them."""
        return {
            name: value for name, value in {"revision": self.revision, "subfolder": self.subfolder}.items() if value
        }

    def download_config(self) -> Path:
        """Download the model's or the adapter's config and its other settings, and return their local folder."""
        config = self.download("config.json") or self.download(ADAPTER_CONFIG)
        if config is None:
            raise KvportError(f"{self.name} is no file or folder, and the hub gives no config.json for it. {_NO_GGUF}")
        for filename in _OTHER_SETTINGS:
            self.download(filename)
        return config.parent

    def download_weights(self) -> Path:
        """Download the weights and the configs, and return the weights file or the index of its shards."""
        self.download_config()
        for filename in (*WEIGHTS_FILES, *ADAPTER_FILES):
            if path := self.download(filename):
                for shard in shard_names(path) if path.suffix == ".json" else ():
                    if self.download(shard) is None:
                        raise KvportError(f"{self.name} lacks {shard}, which its {filename} lists. {CHECK_THE_NAME}")
                if filename in ADAPTER_FILES:
                    self.download(ADAPTER_CONFIG)
                return path
        raise KvportError(f"The hub gives no model.safetensors or pytorch_model.bin for {self.name}. {_NO_GGUF}")

    def was_downloaded_before(self) -> bool:
        """Return whether the cache holds the model's weights."""
        return any(self.is_cached(name) for name in (*WEIGHTS_FILES, *ADAPTER_FILES))

    def is_dispensable(self, filename: str) -> bool:
        """Return True for modules.json, which most programs never download and which changes no output."""
        return filename == _MODULES
