"""Keeps track of the files that a command reads, which its output must not replace."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import click

from kvport.text_input import read_text
from kvport_common.errors import KvportError
from kvport_common.files import require_safe_output

_FOLDER_FILES = ("*config.json", "tokenizer.json", "*.jinja")  # What a model's folder has beside its weights.


def _inputs() -> list[Path]:
    inputs: list[Path] = click.get_current_context().meta.setdefault("kvport.inputs", [])
    return inputs


def read_input(path: Path) -> str:
    """Read a text file, and remember it as an input of this command."""
    _inputs().append(path)
    return read_text(path)


def require_own_output(output: Path, *inputs: Path | None) -> None:
    """Refuse an output that is a checkpoint, a model, or any input."""
    given = [path for path in (*inputs, *_inputs()) if path is not None]
    require_safe_output(output, *given, *(file for path in given for name in _FOLDER_FILES for file in path.glob(name)))
    with suppress(OSError, ValueError):  # No such file yet, or no standard input.
        if output.is_file() and os.path.samestat(output.stat(), os.fstat(sys.stdin.fileno())):
            raise KvportError(f"Cannot write {output}: it is the standard input. Give the output a name of its own.")
