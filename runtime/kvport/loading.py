"""Loads an exported file as a `Model`."""

import os
from typing import TYPE_CHECKING

from kvport.backend.session import start_sessions
from kvport.hub import local_path

if TYPE_CHECKING:
    from kvport.model import Model


def load(
    path: str | os.PathLike[str],
    device: str = "auto",
    threads: int | None = None,
    provider: str | None = None,
    provider_options: dict[str, str] | None = None,
    draft: str | os.PathLike[str] | None = None,
) -> "Model":
    """Load a file that `kvport export` wrote, from a path or from the hub, as `owner/name[@revision][:file.onnx]`.

    `draft` is a faster model with the same vocabulary, for speculative decoding.
    """
    placement = {"device": device, "threads": threads, "provider": provider, "provider_options": provider_options}
    sessions = start_sessions(local_path(path), None if draft is None else local_path(draft), **placement)
    # These imports and the tokenizer take about as long as ONNX Runtime does, so they overlap with its loading.
    from kvport.decode.factory import EngineFactory
    from kvport.model import Model
    from kvport.text.tokenizers import load_tokenizer

    tokenizer = load_tokenizer(sessions[0].file.manifest.tokenizer)
    return Model(EngineFactory.when_loaded(*sessions), tokenizer)
