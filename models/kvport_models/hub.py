"""Downloads from the Hugging Face hub, one needed file at a time."""

import re
from dataclasses import dataclass
from pathlib import Path

from kvport_models.errors import LoadError, explained
from kvport_models.reading.formats import shard_names

WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
_SHORT_NAMES = {name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")}
_SHORT_NAMES["distilgpt2"] = "distilbert/distilgpt2"
_WAY_OUT = "Check the name and the network; a private or gated model needs `hf auth login`."


def name_of(source: str | Path) -> str | None:
    """The hub name that `source` can be. A missing path inside a folder that exists is a mistake, not a name."""
    name = _SHORT_NAMES.get(str(source), str(source))
    if str(source) in _SHORT_NAMES or (re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not Path(name).parent.exists()):
        return name
    return None


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None
    subfolder: str | None = None

    @property
    def keywords(self) -> dict[str, str]:
        """As transformers' `from_pretrained` takes them."""
        return {
            name: value for name, value in {"revision": self.revision, "subfolder": self.subfolder}.items() if value
        }

    def download_config(self) -> Path:
        """The local folder that now holds the model's or the adapter's config, and any generation config."""
        config = self.download("config.json") or self.download(ADAPTER_CONFIG)
        if config is None:
            raise LoadError(f"{self.name} is no file or folder, and the hub gives no config.json for it. {_WAY_OUT}")
        self.download("generation_config.json")
        return config.parent

    def download_weights(self) -> Path:
        """The local weights file, or the index of its shards, beside its config."""
        self.download_config()
        for filename in (*WEIGHTS_FILES, *ADAPTER_FILES):
            if path := self.download(filename):
                for shard in shard_names(path) if path.suffix == ".json" else ():
                    self.download(shard)
                if filename in ADAPTER_FILES:
                    self.download(ADAPTER_CONFIG)
                return path
        raise LoadError(f"The hub gives no model.safetensors or pytorch_model.bin for {self.name}. {_WAY_OUT}")

    def download(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        what = f"{self.name} is no file or folder, and its {filename} cannot be downloaded from the hub"
        with explained(what, _WAY_OUT):
            try:
                return Path(hf_hub_download(self.name, filename, revision=self.revision, subfolder=self.subfolder))
            except errors.EntryNotFoundError:
                return None
