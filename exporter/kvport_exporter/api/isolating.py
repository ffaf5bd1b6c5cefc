"""Decides which jobs run isolated from the user's files, and which folders they may still write to."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from kvport_exporter.progress import Progress, silent
from kvport_models import LoadOptions, isolated, runs_user_code

Result = TypeVar("Result")


def isolated_if_needed(
    source: object,
    loading: LoadOptions,
    job: Callable[[Progress], Result],
    progress: Progress = silent,
    output: Path | None = None,
) -> Result:
    """Return `job(progress)`, run in an isolated process if loading `source` runs the user's code.

    There, only what it writes to the folder `output`, to KVPORT_DEBUG and to the download caches lasts.
    """
    if not runs_user_code(source, loading):
        return job(progress)
    from huggingface_hub.constants import HF_HUB_CACHE

    if debug := os.environ.get("KVPORT_DEBUG"):
        os.makedirs(debug, exist_ok=True)
    tiktoken_cache = os.environ.get("TIKTOKEN_CACHE_DIR") or Path(tempfile.gettempdir(), "data-gym-cache")
    folders = [Path(folder) for folder in (output, debug, HF_HUB_CACHE, tiktoken_cache) if folder]
    return isolated(job, progress, [folder.absolute() for folder in folders if folder.is_dir()])
