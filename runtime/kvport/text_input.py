"""Text from a file or from standard input."""

import io
import sys
from pathlib import Path
from typing import TextIO

from kvport.errors import KvportError

MAX_CHARACTERS = 16 << 20


def read_text(path: Path) -> str:
    """A UTF-8 file's text, with no byte-order mark and with \\n for every line end. `-` is standard input."""
    if str(path) == "-":
        return _read(standard_input(), "Standard input")
    try:
        with path.open(encoding="utf-8-sig") as stream:
            return _read(stream, str(path))
    except OSError as error:
        raise KvportError(f"Cannot read {path}: {error.strerror}.") from error


def standard_input() -> TextIO:
    """Standard input, read like a file unless it is a terminal."""
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty() and sys.stdin.encoding != "utf-8-sig":
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    return sys.stdin


def _read(stream: TextIO, name: str) -> str:
    try:
        text = stream.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise KvportError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
    if len(text) > MAX_CHARACTERS:
        raise KvportError(f"{name} is over the limit of {MAX_CHARACTERS:,} characters. Shorten it.")
    return text
