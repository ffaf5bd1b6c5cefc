"""Runs the source that a user names so that it trains nothing, and loses nothing of theirs.

This guards against what training scripts usually do. It is no sandbox: the source is the user's, and is trusted.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

from kvport_models.own.running.files import sparing_files
from kvport_models.own.running.machine import on_this_machine
from kvport_models.own.running.process import leaving_no_trace


@contextmanager
def guarded(argv: Sequence[str]) -> Iterator[None]:
    """Standard output is kept for results, so what the code prints goes to standard error."""
    with redirect_stdout(sys.stderr), leaving_no_trace(argv), sparing_files(), on_this_machine():
        yield
