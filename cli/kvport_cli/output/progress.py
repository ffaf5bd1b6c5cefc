"""Shows the progress of a long job on stderr: a bar on a terminal, and a few lines anywhere else."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvport_cli.output.terminal import note

_SMALLEST_STEP = 10
_STEP_WITHOUT_TOTAL = 100_000

Show = Callable[[str, int, int | None], None]
"""Takes a title, the amount done, and the total if that is known."""


@contextmanager
def progress(title: str, total: int | None, done: int = 0, unit: str = "") -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount done. A log gets a line for every tenth of the total."""
    step = max(total // 10, _SMALLEST_STEP) if total else _STEP_WITHOUT_TOTAL
    with _bar() as show:

        def advance(amount: int) -> None:
            nonlocal done
            before, done = done, done + amount
            if show:
                show(title, done, total)
            elif done // step > before // step:
                note((f"{min(done, total):,}/{total:,} {unit}" if total else f"{done:,} {unit}").rstrip())

        advance(0)
        yield advance


@contextmanager
def showing_progress() -> Iterator[Callable[[str], None]]:
    """Yield a function to call with each stage of an export. A log gets a line for each stage."""
    from kvport_exporter.progress import Counted

    announce = functools.lru_cache(maxsize=1)(note)
    with _bar() as show:

        def report(stage: str) -> None:
            title, done, total = (
                (stage.stage, stage.done, stage.total) if isinstance(stage, Counted) else (stage, 0, None)
            )
            if show:
                show(title, done, total)
            else:
                announce(title)

        yield report


@contextmanager
def _bar() -> Iterator[Show | None]:
    """Yield a function that updates one line with a bar and the time left, or None if stderr is no terminal."""
    from rich import progress as rich
    from rich.console import Console

    console = Console(stderr=True)
    if not console.is_terminal:
        yield None
        return
    name = rich.TextColumn("{task.description}", markup=False)
    columns = rich.SpinnerColumn(), name, rich.BarColumn(), rich.TaskProgressColumn(), rich.TimeRemainingColumn()
    with rich.Progress(*columns, console=console, transient=True, speed_estimate_period=3600) as bars:

        def show(title: str, done: int, total: int | None) -> None:
            if [(task.description, task.total) for task in bars.tasks if task.completed <= done] != [(title, total)]:
                for task in bars.task_ids:  # A new job starts its own estimate of the time left.
                    bars.remove_task(task)
                bars.add_task(title, total=total, completed=done)
            bars.update(bars.task_ids[0], completed=done)

        yield show
