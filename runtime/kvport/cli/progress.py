"""The progress of a long job, on stderr."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvport.cli.terminal import note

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
