"""Downloads from the Hugging Face hub, one needed file at a time."""

import re
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from kvport_models.checkpoints.formats import shard_names
from kvport_models.errors import LoadError, explained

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
_COMMIT = "[0-9a-f]{40}"
_WAY_OUT = "Check the name and the network; a private or gated model needs `hf auth login`."
_NO_GGUF = "Check the name. GGUF files are not exported: name the model that they were made from."


def name_of(source: str | Path) -> str | None:
    """The hub name that `source` can be. A missing path inside a folder that exists is a mistake, not a name."""
    name = _SHORT_NAMES.get(str(source), str(source))
    if str(source) in _SHORT_NAMES or (re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not Path(name).parent.exists()):
        return name
    return None


@dataclass
class Repository:
    name: str
    revision: str | None = None
    """The first download replaces a branch or a tag with its commit, so that all files come from that one."""
    subfolder: str | None = None

    @property
    def keywords(self) -> dict[str, str]:
        """As transformers' `from_pretrained` takes them."""
        return {
            name: value for name, value in {"revision": self.revision, "subfolder": self.subfolder}.items() if value
        }

    def download_config(self) -> Path:
        """Download the model's or the adapter's config and its other settings, and return their local folder."""
        config = self.download("config.json") or self.download(ADAPTER_CONFIG)
        if config is None:
            raise LoadError(f"{self.name} is no file or folder, and the hub gives no config.json for it. {_NO_GGUF}")
        for filename in _OTHER_SETTINGS:
            self.download(filename)
        return config.parent

    def download_weights(self) -> Path:
        """The local weights file, or the index of its shards, beside its config."""
        self.download_config()
        for filename in (*WEIGHTS_FILES, *ADAPTER_FILES):
            if path := self.download(filename):
                for shard in shard_names(path) if path.suffix == ".json" else ():
                    if self.download(shard) is None:
                        raise LoadError(f"{self.name} lacks {shard}, which its {filename} lists. {_WAY_OUT}")
                if filename in ADAPTER_FILES:
                    self.download(ADAPTER_CONFIG)
                return path
        raise LoadError(f"The hub gives no model.safetensors or pytorch_model.bin for {self.name}. {_NO_GGUF}")

    def download(self, filename: str) -> Path | None:
        """Download a file, or return None if the repository has none of that name. A failure of the hub is an error."""
        from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download

        if re.fullmatch(_COMMIT, self.revision or "") and self._cached(filename) is _CACHED_NO_EXIST:
            return None  # A commit never changes. With no network, asking again would wait for the client's retries.
        what = f"{self.name} is no file or folder, and its {filename} cannot be downloaded from the hub"
        with explained(what, f"{_WAY_OUT} HF_HUB_OFFLINE=1 uses the cached files alone."):
            try:
                path = Path(hf_hub_download(self.name, filename, revision=self.revision, subfolder=self.subfolder))
            except errors.LocalEntryNotFoundError as error:  # A timeout, a 429, a 5xx, or a mirror's plain 404.
                status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
                if status != HTTPStatus.NOT_FOUND and not self._counts_as_absent(filename, status):
                    raise
                return None
            except errors.EntryNotFoundError:
                return None
        if commit := re.search(f"/snapshots/({_COMMIT})/", path.as_posix()):
            self.revision = commit[1]
        return path

    def _counts_as_absent(self, filename: str, status: int | None) -> bool:
        """Whether to go on without a file that is not cached, when the hub gave an error's `status` or no answer.

        A model whose weights are cached was downloaded before, so with no network it is used as it is. A failing hub
        does not hold it up for modules.json either, which most programs never download and which changes no output.
        """
        from huggingface_hub import _CACHED_NO_EXIST, constants

        if constants.HF_HUB_OFFLINE or self._cached(filename) is _CACHED_NO_EXIST:
            return True
        has_weights = any(isinstance(self._cached(name), str) for name in (*WEIGHTS_FILES, *ADAPTER_FILES))
        return has_weights and (status is None or filename == _MODULES)

    def _cached(self, filename: str) -> object:
        """Return the file's path in the cache, the client's mark for a file that the hub does not have, or None."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(
            self.name, Path(self.subfolder or "", filename).as_posix(), revision=self.revision
        )
