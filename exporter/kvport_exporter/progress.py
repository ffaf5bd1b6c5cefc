"""Tells the caller what an export is doing."""

from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

Progress = Callable[[str], None]
Item = TypeVar("Item")


class Counted(str):
    """A stage's name with its progress. As text: `Rounding weights (3 of 120)`."""

    stage: str
    done: int
    total: int

    def __new__(cls, stage: str, done: int, total: int) -> "Counted":
        text = super().__new__(cls, f"{stage} ({done:,} of {total:,})")
        text.stage, text.done, text.total = stage, done, total
        return text

    def __reduce__(self) -> tuple[type, tuple[str, int, int]]:
        return Counted, (self.stage, self.done, self.total)


def in_phase(progress: Progress, number: int, total: int) -> Progress:
    """Put the whole export's position before each stage, as in `[2/5] Tracing`."""

    def report(stage: str) -> None:
        prefix = f"[{number}/{total}] "
        progress(
            Counted(prefix + stage.stage, stage.done, stage.total) if isinstance(stage, Counted) else prefix + stage
        )

    return report


def counting(items: Collection[Item], stage: str, progress: Progress) -> Iterator[Item]:
    """Yield the items, and report before each how many are done."""
    for done, item in enumerate(items):
        progress(Counted(stage, done, len(items)))
        yield item


def silent(stage: str) -> None:
    """Report nothing."""
    pass
