"""Output in which a user's or a model's text stays text."""

import json
import re
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Spell out the control characters that a terminal would obey. Tabs and newlines stay."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def write(text: str) -> None:
    """Text on stdout, at once. A file or a pipe gets it unchanged."""
    sys.stdout.write(harmless(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def note(message: str) -> None:
    """A line on stderr."""
    print(harmless(message), file=sys.stderr, flush=True)


def as_json(record: Any) -> str:
    text = json.dumps(record, indent=2, ensure_ascii=False)
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def console() -> "Console":
    """For tables. It reads no markup, and uses colour only on a terminal."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False)
