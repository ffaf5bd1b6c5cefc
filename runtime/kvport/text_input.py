"""Reads a user's text from a file or from standard input."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TextIO

from kvport_common.errors import KvportError

MAX_CHARACTERS = 16 << 20
_PIECE = 1 << 14


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with no byte-order mark and with \\n for every line end. `-` is standard input."""
    with opened_text(path) as pieces:
        text = "".join(islice(pieces, MAX_CHARACTERS // _PIECE + 1))
    if len(text) > MAX_CHARACTERS:
        raise KvportError(f"{_name(path)} is over the limit of {MAX_CHARACTERS:,} characters. Shorten it.")
    return text


@contextmanager
def opened_text(path: Path) -> Iterator[Iterator[str]]:
    """Give what `read_text` would read as an iterator of pieces, with no limit on its length."""
    with ExitStack() as stack:
        try:
            stream = standard_input() if str(path) == "-" else stack.enter_context(path.open(encoding="utf-8-sig"))
        except OSError as error:
            raise KvportError(f"Cannot read {path}: {error.strerror}.") from error
        yield _pieces(partial(stream.read, _PIECE), _name(path))


def piped_lines() -> Iterator[str]:
    """Read standard input line by line, without the line ends. Each line has the limit of a whole text."""
    for line in _pieces(partial(standard_input().readline, MAX_CHARACTERS + 1), "Standard input"):
        if len(text := line.removesuffix("\n")) > MAX_CHARACTERS:
            raise KvportError(f"A line of standard input is over the limit of {MAX_CHARACTERS:,} characters.")
        yield text


def standard_input() -> TextIO:
    """Return standard input, set to be decoded like a file unless it is a terminal."""
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty() and sys.stdin.encoding != "utf-8-sig":
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    return sys.stdin


def _name(path: Path) -> str:
    return "Standard input" if str(path) == "-" else str(path)


def _pieces(read: Callable[[], str], name: str) -> Iterator[str]:
    try:
        while piece := read():
            yield piece
    except UnicodeDecodeError as error:
        raise KvportError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
