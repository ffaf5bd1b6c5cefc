"""Defines the errors that a user can fix, and helpers that word them."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any


class Remedy:
    """The change to an export command that gets past a refusal. The exporter shows the result as "Next: ...".

    Options have their Python names, and None removes one: `Remedy(precision="fp16", target_kl=None)`. A dict or a
    tuple is added to what the user gave: `Remedy(overrides={"n_head": 2})`. A value that only the user knows is a
    placeholder in capitals: `Remedy(context="N")`. `source` replaces the source.
    """

    def __init__(self, *, source: str | None = None, **options: Any) -> None:
        self.source, self.options = source, options


ANOTHER_TOKENIZER = Remedy(tokenizer="TOKENIZER")


class KvportError(Exception):
    """A mistake that the user can fix. The message names the cause and the way out."""

    def __init__(self, message: str, remedy: Remedy | None = None) -> None:
        super().__init__(message)
        self.remedy = remedy


class ModelFileError(KvportError):
    """The file is not a usable kvport model."""


class DeviceError(KvportError):
    """The device or execution provider cannot be used."""


@contextmanager
def explained(what: str, way_out: str = "", remedy: Remedy | None = None) -> Iterator[None]:
    """Report any failure of code that is not ours (a parser, a library, a user's model) as a KvportError."""
    try:
        yield
    except KvportError:
        raise
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {str(error).strip()[:500]}".rstrip(": .")
        raise KvportError(f"{what} ({cause}). {way_out}".strip(), remedy) from error


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a remark that offers the known names closest to `name`, or an empty string."""
    matches = difflib.get_close_matches(name[:200], list(known), n=2)
    return f" (nearest: {', '.join(matches)})" if matches else ""


def listed(names: Sequence[str], most: int = 8) -> str:
    """Join the first few names, and count the others."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def require_library(module: str, purpose: str, extra: str = "export") -> None:
    """Refuse to go on without a library, and name the extra that installs it."""
    if find_spec(module) is None:
        raise KvportError(f'{purpose} needs {module}. In a clone of kvport, run: pip install ".[{extra}]"')
