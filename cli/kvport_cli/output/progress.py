"""The progress of a long job, on stderr."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvport_cli.output.terminal import note

_SMALLEST_STEP = 10


@contextmanager
def progress(doing: str, total: int | None, done: int = 0, unit: str = "") -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount done. A terminal gets a bar, and a log a line for every tenth."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, ProgressColumn

    console = Console(stderr=True)
    columns: tuple[str | ProgressColumn, ...] = (*Progress.get_default_columns(), MofNCompleteColumn(), unit)
    step = max(total // 10, _SMALLEST_STEP) if total else 100_000
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=2) as bar:
        task = bar.add_task(doing, total=total, completed=done)

        def advance(amount: int) -> None:
            nonlocal done
            before, done = done, done + amount
            if console.is_terminal:
                bar.advance(task, amount)
            elif done // step > before // step:
                note((f"{min(done, total):,}/{total:,} {unit}" if total else f"{done:,} {unit}").rstrip())

        yield advance


@contextmanager
def showing_progress() -> Iterator[Callable[[str], None]]:
    """One changing line on a terminal, with a bar and the time left. Anywhere else, a line for each stage."""
    from rich import progress
    from rich.console import Console

    from kvport_exporter.progress import Counted

    console = Console(stderr=True)
    if not console.is_terminal:
        announce = functools.lru_cache(maxsize=1)(note)
        yield lambda stage: announce(stage.stage if isinstance(stage, Counted) else stage)
        return
    name, left = progress.TextColumn("{task.description}", markup=False), progress.TimeRemainingColumn()
    columns = progress.SpinnerColumn(), name, progress.BarColumn(), progress.TaskProgressColumn(), left
    with progress.Progress(*columns, console=console, transient=True, speed_estimate_period=3600) as bars:

        def show(stage: str) -> None:
            title, done, total = (
                (stage.stage, stage.done, stage.total) if isinstance(stage, Counted) else (stage, 0, None)
            )
            if [(task.description, task.total) for task in bars.tasks if task.completed <= done] != [(title, total)]:
                for task in bars.task_ids:
                    bars.remove_task(task)
                bars.add_task(title, total=total)
            bars.update(bars.task_ids[0], completed=done)

        yield show
