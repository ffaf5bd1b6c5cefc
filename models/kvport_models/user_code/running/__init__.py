"""Runs the source that a user names so that it trains nothing, and changes none of their files.

This protects against what training scripts do. It is no defence against an attacker: the source is the user's own.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

from kvport_models.user_code.running import isolation
from kvport_models.user_code.running.audit_hook import protecting_files
from kvport_models.user_code.running.machine import as_single_process
from kvport_models.user_code.running.process import ending_threads, restoring_process_state


@contextmanager
def guarded(argv: Sequence[str]) -> Iterator[None]:
    """Run the user's code in this block. Afterwards its threads are ended, and what it wrote is discarded.

    Inside `isolation.isolated`, the kernel keeps its writes from the real files. Elsewhere an audit hook does.
    Standard output is kept for results, so what the code prints goes to standard error.
    """
    overlays = isolation.overlays
    with (
        overlays.fresh() if overlays else protecting_files(),
        redirect_stdout(sys.stderr),
        restoring_process_state(argv),
        as_single_process(),
        ending_threads(),
    ):
        yield
