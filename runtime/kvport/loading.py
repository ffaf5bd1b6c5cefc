"""From a file to a model, in as little time as can be."""

import os
from typing import TYPE_CHECKING

from kvport.backend.session import start_sessions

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
    """Open a file that `kvport export` wrote. `draft` is a faster one, whose guesses this one checks."""
    placement = {"device": device, "threads": threads, "provider": provider, "provider_options": provider_options}
    sessions = start_sessions(path, draft, **placement)
    # These imports and the tokenizer take about as long as ONNX Runtime does, so they go on beside it.
    from kvport.decode.factory import EngineFactory
    from kvport.model import Model
    from kvport.text.tokenizers import load_tokenizer

    tokenizer = load_tokenizer(sessions[0].file.manifest.tokenizer)
    return Model(EngineFactory.when_loaded(*sessions), tokenizer)
