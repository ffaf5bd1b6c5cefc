"""Runs the source that a user names so that it trains nothing, and changes none of their files.

This protects against what training scripts do. It is no defence against an attacker: the source is the user's own.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

from kvport_models.user_code.running import isolation
from kvport_models.user_code.running.audit_hook import refusing_harm
from kvport_models.user_code.running.machine import on_this_machine
from kvport_models.user_code.running.process import ending_threads, leaving_no_trace


@contextmanager
def guarded(argv: Sequence[str]) -> Iterator[None]:
    """Run the user's code in this block. Afterwards its threads are ended, and what it wrote is discarded.

    Inside `isolation.isolated`, the kernel keeps its writes from the real files. Elsewhere an audit hook does.
    Standard output is kept for results, so what the code prints goes to standard error.
    """
    overlays = isolation.overlays
    with (
        overlays.fresh() if overlays else refusing_harm(),
        redirect_stdout(sys.stderr),
        leaving_no_trace(argv),
        on_this_machine(),
        ending_threads(),
    ):
        yield
