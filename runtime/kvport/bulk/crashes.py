"""Finds the line that kills a worker process, so that it is not retried for ever.

A worker cannot report its own death. So it counts each piece of work up before it begins, and down when it ends, in
another process. What is left counted is the number of workers that died of it.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from kvport.bulk import output
from kvport.bulk.runner import JobSpec, Runner
from kvport.bulk.source import InputBlock, read_block, split_block
from kvport_common.errors import KvportError

_RETRIES = 1  # A first death may be the machine's fault. Running the whole block again then gives the same bytes.
_LOAD_RETRIES = 3
_KILLED = "The worker process died while it ran this line, perhaps for lack of memory."


class Attempts:
    """The work that was begun and has not ended, for all workers of a job."""

    def __init__(self) -> None:
        self._open: Counter[Hashable] = Counter()

    def count(self, work: Hashable, change: int) -> int:
        """Change the number of open attempts at the work, and return the number before."""
        before = self._open[work]
        self._open[work] += change
        if not self._open[work]:
            del self._open[work]
        return before


class GuardedRunner:
    """Runs blocks in a process that may die. `count` calls the job's `Attempts.count`."""

    def __init__(self, spec: JobSpec, count: Callable[[Hashable, int], int]) -> None:
        self._spec = spec
        self._count = count
        self._runner: Runner | None = None

    def run(self, block: InputBlock) -> bytes:
        """Return the block's output lines. If it has killed workers before, its lines run one at a time."""
        runner = self._load(block)
        with self._attempt("block", block) as deaths:
            if deaths <= _RETRIES:
                return b"".join(runner.run(block))
            pairs = zip(read_block(self._spec.source, block), split_block(self._spec.source, block), strict=True)
            lines: list[bytes] = []
            for record, line in pairs:
                with self._attempt("line", line) as deaths:
                    lines += [output.failed(record, _KILLED)] if deaths else runner.run(line)
            return b"".join(lines)

    def _load(self, block: InputBlock) -> Runner:
        """Load the model, once. A death here is no line's fault, so it ends the job."""
        if self._runner is None:
            with self._attempt("load", block) as deaths:
                if deaths > _LOAD_RETRIES:
                    raise KvportError(
                        f"{deaths} workers died while loading the model. Check that they have the memory."
                    )
                self._runner = Runner(self._spec)
        return self._runner

    @contextmanager
    def _attempt(self, kind: str, block: InputBlock) -> Iterator[int]:
        """Yield how many workers have died of this work."""
        deaths = self._count((kind, block.record), 1)
        try:
            yield deaths
        finally:
            self._count((kind, block.record), -1)
