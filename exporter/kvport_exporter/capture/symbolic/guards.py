"""Records the guards of a run: what the code asked about its sizes, and so at which lengths it would run alike.

if 60 < ids.shape[1] < 200: ...      at length 17:  holds up to 60
for t in range(ids.shape[1]): ...    the length escapes as a plain number:  exact at 17 alone
"""

import operator
import sys
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import numpy as np

from kvport_common.errors import Remedy
from kvport_exporter.capture.symbolic.frames import (
    asking_frame,
    is_recursive,
    loops_in,
    model_frames,
    source_line,
    user_frame,
)
from kvport_exporter.capture.symbolic.loop_counters import Counters
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir.sizes import BATCH, LENGTH, Size, has, is_symbolic, resolve, unbacked_symbols, values_of

Lengths = np.ndarray
"""A set of lengths: a bool for each from 0, which is never in it, to the context."""
Tests = dict[tuple[str, str], set[Size]]
"""What was compared with zero, by source line and comparison."""

_SOME_COUNT = 3


class Guards:
    """Answers one run's tests on symbolic sizes, and keeps the sets of lengths for which the answers hold.

    The batch size is answered as 1: each sequence of a batch must get what the model gives it alone.
    """

    def __init__(self, length: int, context: int, earlier: Tests, recursive: set[CodeType]) -> None:
        """`earlier` is what the model's earlier runs tested.

        `recursive` gains the functions that call themselves until a size runs out. Each counts as a loop.
        """
        self.sizes = {BATCH: 1, LENGTH: length}
        self.holds: Lengths = np.arange(context + 1) > 0
        """Where every test comes out as it did here."""
        self.exact: Lengths = self.holds.copy()
        """Where also every number that escaped is the same."""
        self.same_iterations: Lengths = self.holds.copy()
        """Where every number that escaped is the same, whatever the tests give."""
        self.by_strides: Lengths = self.holds.copy()
        """Where every write that was read back reaches the same tensors."""
        self.counters: Counters | None = None
        """Set for a run in which the counters of loops are symbols."""
        self.loop_tests: set[tuple[str, str, Size]] = set()
        """The tests that may have come from a concrete loop counter, each as its line, comparison and difference."""
        self.concrete_at: dict[str, None] = {}
        """The lines at which the model's own code got a size as a concrete number, other than as a trip count."""
        self.tested_in: list[FrameType] = []
        self.lines: list[str] = []
        """Of the tests that narrowed `holds`."""
        self.tests: Tests = defaultdict(set)
        self.escapes: dict[str, Size] = {}
        self.changes_at: dict[int, str] = {}
        """The next length at which each trip count or escaped number is another, with its line."""
        self.last_escaped: Size = None
        self.escaped_in: list[FrameType] = []
        self.refusals: list[Unsupported] = []
        """What the tracer raised into the model's code, which might catch it."""
        self.ask: Callable[[str, Size], bool]
        """Answers tests on data-dependent numbers."""
        self._earlier = earlier
        self._recursive = recursive
        self._loops: dict[FrameType, set[range]] = defaultdict(set)

    def test(self, comparison: str, difference: Size) -> bool:
        """Compare a size with zero at this run's length, and guard on the outcome."""
        frame, compare = asking_frame(), getattr(operator, comparison)
        if self.counters and self.counters.are_in(difference):
            if not unbacked_symbols(difference):
                return self.counters.answer(comparison, difference, self.sizes)
            difference = self.without_counters(difference)
        if counts := unbacked_symbols(difference):
            if frame:
                return self.ask(comparison, difference)
            return compare(resolve(difference, {**self.sizes, **dict.fromkeys(counts, _SOME_COUNT)}), 0)
        # Torch's operators take shortcuts for sizes of 1. Their general way is right for those too.
        is_shortcut = frame is None and comparison in ("eq", "ne")
        batch, length = 1 + is_shortcut, self.sizes[LENGTH]
        if not has(difference, LENGTH):
            return compare(resolve(difference, {BATCH: batch}), 0)
        answers = outcomes(comparison, difference, batch, len(self.holds))
        answer = bool(answers[length])
        same = answers == answer
        same[1] |= is_shortcut
        if frame and not same[1:].all() and is_recursive(frame):
            self._recursive.add(frame.f_code)
        if frame and frame.f_code in self._recursive:
            self._loops[frame].add(range(sys.maxsize))
            self.count_iterations(difference)
        elif frame and (loop := loops_in(frame.f_code).get(frame.f_lineno)) and loop.is_while:
            self.count_iterations(difference, same)
        elif not same[1:].all():
            self.tested_in += [frame] if frame else []
            self._narrow(same, (source_line(), comparison), difference, answer == (comparison == "eq"))
        return answer

    def _narrow(self, same: Lengths, test: tuple[str, str], difference: Size, equal: bool) -> None:
        """Restrict the run to the lengths `same`, at which a test has the same outcome.

        After an escape, the length may be compared with a number that came from it. That is no other path of the code.
        """
        is_new = difference not in self._earlier.get(test, ())
        pinned = test in self._earlier or (equal and test[1] in ("eq", "ne"))
        self.tests[test].add(difference)
        if self.escapes and (self.in_loop() or (is_new and pinned)):
            self.exact &= same
            self.loop_tests.add((*test, difference))
        else:
            self.require(same)

    def same_answer(self, comparison: str, difference: Size) -> Lengths:
        """Return the lengths at which this test has the outcome that it has in this run."""
        answers = outcomes(comparison, difference, 1, len(self.holds))
        return answers == answers[self.sizes[LENGTH]]

    def require(self, same: Lengths) -> None:
        """Restrict the run to these lengths. At the others the code takes another path."""
        if (self.holds & ~same).any():
            self.lines.append(source_line())
        self.holds &= same
        self.exact &= same

    def include(self, other: "Guards") -> None:
        """Add the guards of the other side of a data-dependent branch, which ran at the same length."""
        self.holds &= other.holds
        self.exact &= other.exact
        self.same_iterations &= other.same_iterations
        self.by_strides &= other.by_strides
        self.loop_tests |= other.loop_tests
        self.concrete_at |= other.concrete_at
        self.lines += other.lines
        self.escapes |= other.escapes
        self.changes_at |= other.changes_at

    def escape(self, size: Size) -> Any:
        """Return a size as a concrete number. The code may do anything with it, so the run is exact only where it is
        the same.
        """
        if self.counters and self.counters.are_in(size):
            self.escaped_in.append(frame := user_frame())
            self.counters.escape(size, frame)
            if not is_symbolic(size := self.counters.resolve(size)):
                return size
        if asking_frame():
            self.concrete_at[source_line()] = None
        return self.count_iterations(size)

    def count_iterations(self, size: Size, same: Lengths | None = None) -> Any:
        """Return a concrete trip count for a loop or recursion. `same` are the lengths at which it would go alike."""
        frame = user_frame()
        self.escaped_in.append(frame)
        if unbacked_symbols(size):
            raise refusal(f"{source_line()} needs a Python number that depends on the tokens")
        loop = loops_in(frame.f_code).get(frame.f_lineno)
        self._loops[frame].add(range(frame.f_lineno, (loop.last_line if loop else frame.f_lineno) + 1))
        self.escapes.setdefault(source_line(), size)
        self.last_escaped = size
        if has(size, BATCH):
            raise refusal(f"{source_line()} needs the batch size as a Python number")
        same = self.same_answer("eq", size - resolve(size, self.sizes)) if same is None else same.copy()
        same[length := self.sizes[LENGTH]] = True
        if further := int(same[length:].argmin()):
            self.changes_at.setdefault(length + further, source_line())
        self.exact &= same
        self.same_iterations &= same
        return resolve(size, self.sizes)

    def without_counters(self, size: Size) -> Size:
        """Replace loop counters by their values on this iteration, in a size that goes to torch."""
        if not (self.counters and self.counters.are_in(size)):
            return size
        self.counters.record(size)
        return self.counters.resolve(size)

    def watch_variables(self) -> None:
        """Record the concrete numbers that the model's code holds, once a size has escaped."""
        if self.counters and self.escapes:
            for frame in model_frames():
                self.counters.watch(frame.f_code, frame.f_locals)

    def current_loop(self) -> tuple[CodeType, int] | None:
        """Return the outermost running loop whose trip count follows the length, as its code and its first line."""
        frame: FrameType | None = sys._getframe(1) if self._loops else None
        found = None
        while frame:
            if frame in self._loops:
                starts = [lines.start for lines in self._loops[frame] if frame.f_lineno in lines]
                found = (frame.f_code, min(starts)) if starts else found
            frame = frame.f_back
        return found

    def in_loop(self) -> bool:
        """Return whether a loop whose trip count follows the length is running."""
        return self.current_loop() is not None


GUARDS: ContextVar[Guards] = ContextVar("guards")
"""Of the run that is being recorded."""


def refusal(message: str, remedy: Remedy | None = None) -> Unsupported:
    """Make the error for something that cannot be traced, and note it in the current run."""
    error = Unsupported(message, remedy)
    if guards := GUARDS.get(None):
        guards.refusals.append(error)
    return error


@lru_cache(maxsize=64)
def outcomes(comparison: str, difference: Size, batch: int, count: int) -> Lengths:
    """Return the outcome of comparing a size with zero, for each length below `count`."""
    with np.errstate(all="ignore"):
        values = values_of(difference, {BATCH: batch, LENGTH: np.arange(count, dtype=np.float64)})
    return np.broadcast_to(getattr(operator, comparison)(values, 0), count)
