"""Writes to stdout and stderr, so that a user's or a model's text stays text."""

import errno
import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MARKS = {" ": "␣", "\n": "↵", "\t": "⇥"}


def set_up_streams() -> None:
    """Give files and pipes UTF-8 and plain newlines on every system. A terminal escapes what it cannot show."""
    for name, mode in {"stdin": "r", "stdout": "w", "stderr": "w"}.items():
        if getattr(sys, name) is None:  # The caller closed it.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            redirected: dict[str, Any] = {} if stream.isatty() else {"encoding": "utf-8", "newline": "\n"}
            stream.reconfigure(errors="backslashreplace", **redirected)


def harmless(text: str) -> str:
    """Spell out the control characters that a terminal would obey. Tabs and newlines stay."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def visible(token: str, drawable: Callable[[str], bool] = str.isprintable) -> str:
    """Make each character of a token visible: whitespace as a mark, and what cannot be drawn as its Python escape."""
    return "".join(_MARKS.get(one) or (one if drawable(one) else ascii(one)[1:-1]) for one in token)


def as_json(record: Any) -> str:
    """Format a record as indented JSON with no raw control characters."""
    text = json.dumps(record, indent=2, ensure_ascii=False)
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def note(message: str) -> None:
    """Write a line to stderr."""
    print(harmless(message), file=sys.stderr, flush=True)


def write(text: str) -> None:
    """Write text to stdout at once. A file or a pipe gets it unchanged."""
    with _writing_stdout():
        sys.stdout.write(harmless(text) if sys.stdout.isatty() else text)
        sys.stdout.flush()


@contextmanager
def console() -> Iterator["Console"]:
    """Yield a console for tables on stdout. It reads no markup, and uses colour only on a terminal."""
    from rich.console import Console

    with _writing_stdout():
        yield Console(markup=False, emoji=False, highlight=False)


@contextmanager
def _writing_stdout() -> Iterator[None]:
    """Discard the output that follows a failed write. Python would retry it on exit, and end with status 120."""
    try:
        yield
    except OSError as error:
        with suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if sys.platform == "win32" and error.errno == errno.EINVAL:  # That is how Windows reports a closed pipe.
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from error
        raise
