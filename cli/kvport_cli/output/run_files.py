"""Writes the files of `kvport run`."""

from __future__ import annotations

from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from kvport_common.errors import KvportError
from kvport_common.files import written_whole

if TYPE_CHECKING:
    from kvport.text.tokenizers import Tokenizer
    from kvport_cli.output.samples import Sample


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically, with its line ends unchanged."""
    with written_whole(path) as staged:
        staged.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def new_folder(parent: Path) -> Path:
    """Make a folder that is named for the time, and that no other run shares."""
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    names = (stamp if number == 1 else f"{stamp}-{number}" for number in count(1))
    try:
        parent.mkdir(parents=True, exist_ok=True)
        while not _made(folder := parent / next(names)):
            pass
    except OSError as error:
        raise KvportError(f"Cannot make a folder in {parent}: {error.strerror}. Choose another --out-dir.") from error
    return folder


def _made(folder: Path) -> bool:
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def write_charts(kind: str, samples: list[Sample], tokenizer: Tokenizer, last_k_tokens: int, folder: Path) -> None:
    """Draw each sample's charts into `folder`."""
    from kvport_cli.output.charts import save_charts, steps_of

    for number, sample in enumerate(samples, 1):
        steps = steps_of(tokenizer, sample.prompt_ids, sample.events, last_k_tokens)
        save_charts(kind, steps, folder, f"sample-{number}-" if len(samples) > 1 else "")
