"""Finds up to which length a loop goes on as it began. It is traced for a few iterations, and may take thousands.

Two more runs, with different trip counts and with symbols for the counters, show what could change later:

- a test or a formula of a counter, which is then computed for every iteration of the context;
- a test on the length inside the loop, which is computed for every length;
- a concrete number that follows the iteration. Nothing is known of it, so the longest text is traced.
"""

import gc
import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import sympy

from kvport_exporter.capture.control_flow.paths import rare_op_kinds
from kvport_exporter.capture.control_flow.strands import NoLoop, curve_through
from kvport_exporter.capture.recorder import Run
from kvport_exporter.capture.symbolic.frames import numbers_near
from kvport_exporter.capture.symbolic.guards import Lengths, outcomes
from kvport_exporter.capture.symbolic.loop_counters import ITERATION, Counters, Use
from kvport_exporter.capture.symbolic.value_numbering import ValueNumbering
from kvport_exporter.capture.trace import OtherPath
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.sizes import BATCH, LENGTH, Size, has, values_of

_VERIFIED_ITERATIONS, _FITTED_ITERATIONS = 3, 4
LONG_TRACE_OPERATIONS = 40_000
"""The budget for tracing long texts, of ten seconds or so."""


class Change(NamedTuple):
    """Says that from this length on, the loop may not do what it did on the iterations that were traced."""

    length: int
    location: str


class Runs(Protocol):
    """Runs the model at a length, with symbolic loop counters if `counters` is given."""

    def __call__(self, length: int, counters: Counters | None = None) -> Run: ...


@dataclass(frozen=True)
class LoopExtrapolation:
    """Finds the lengths at which the loops of a run may not go on as they began."""

    runs: Runs
    number: ValueNumbering
    own: Run
    context: int
    is_recursive: bool
    operations_spent: Callable[[], int]
    """Gives the number of operations that all runs of the model have taken so far."""

    def of_rolled_loop(self, lengths: tuple[int, int], chunk: int, agrees: Callable[[int], bool]) -> list[OtherPath]:
        """Return the lengths that a rolled loop does not stand for, as other paths.

        `lengths` are the shortest and longest that were merged. `agrees` traces another length, and compares its graph.
        """
        seen = lengths[-1]
        if seen >= self.context:
            return []
        watched = self._watch(lengths)
        each = self.runs(seen).explored_operations * chunk / seen
        changes = list(watched.length_changes())
        # Another loop, such as one that doubles, took the same iterations in all merged runs, and so was not rolled.
        for length, place in self.runs(lengths[0]).guards.changes_at.items():
            if seen < length < min([self.context + 1, *(change.length for change in changes)]):
                tries = sorted({math.ceil(one / chunk) for one in (length, min(2 * length, self.context))})
                if not all(count * each <= LONG_TRACE_OPERATIONS and agrees(count * chunk) for count in tries):
                    changes.append(Change(length, place))
        if watched.are_counted:
            return self._paths([*changes, *watched.counter_changes(chunk)])
        last = min([self.context, *(change.length - 1 for change in changes)])
        wanted = math.ceil(last / chunk)
        reach = self._longest_that(lambda iterations: agrees(iterations * chunk), seen // chunk, wanted, each, chunk)
        return self._paths([*changes, Change(reach * chunk + 1, self._location)])

    def of_few_iterations(self, rest: Lengths) -> list[OtherPath]:
        """Return the other paths of a graph whose loop stays unrolled, and so does not hold the lengths `rest`.

        Verification must show that more iterations go on with the graph's recurrence.
        """
        lengths = self._with_more_iterations()
        verified_to = 2 * lengths[-1] - lengths[-2] if len(lengths) == _VERIFIED_ITERATIONS else self.context
        changes = [Change(length, self._location) for length in lengths if not self._has_no_new_ops(length)]
        if len(lengths) > 1:
            watched = self._watch(lengths[-2:])
            changes += watched.length_changes()
            if watched.are_counted and not self.is_recursive:
                changes += watched.counter_changes(None)
            elif self.is_recursive or lengths[-1] >= 1.9 * lengths[-2]:  # Each iteration doubles the reach.
                reach = self._longest_that(self._has_no_new_ops, lengths[-1], self.context, 0)
                if self._operations(reach // 2) >= self._operations(reach):
                    reach, verified_to = min(reach, self._reach_of_last_iteration(reach)), self.context
                changes.append(Change(reach + 1, self._location))
            else:
                each, verified_to = self.runs(lengths[-1]).explored_operations / lengths[-1], self.context
                reach = self._longest_that(self._has_no_new_ops, lengths[-1], self.context, each)
                changes.append(Change(reach + 1, self._location))
        more = [OtherPath(rest, self._location, more_iterations=True, verified_to=verified_to)] if rest.any() else []
        return more + self._paths(changes)

    def test_on_the_length(self) -> str | None:
        """Return the line of a test inside a loop that has another outcome for long texts, if there is one."""
        lengths = self._with_more_iterations()
        return (
            next((change.location for change in self._watch(lengths[-2:]).length_changes()), None)
            if lengths[1:]
            else None
        )

    @property
    def _location(self) -> str:
        return ", ".join(self.own.guards.escapes)

    def _paths(self, changes: list[Change]) -> list[OtherPath]:
        every = np.arange(self.context + 1)
        return [OtherPath(every >= length, place, differs=True) for length, place in changes if length <= self.context]

    def _watch(self, lengths: Sequence[int]) -> "_Watched":
        fewer, more = (self.runs(length, Counters()) for length in lengths)
        return _Watched(self.runs, self.number, fewer, more, self.context)

    def _with_more_iterations(self) -> list[int]:
        """Return the run's own length, and the next ones at which its loops take more iterations."""
        lengths = [self.own.guards.sizes[LENGTH]]
        while len(lengths) < _VERIFIED_ITERATIONS:
            later = np.flatnonzero(~self.runs(lengths[-1]).guards.same_iterations[lengths[-1] : self.context + 1])
            if not len(later):
                break
            lengths.append(lengths[-1] + int(later[0]))
        return lengths

    def _longest_that(
        self, holds: Callable[[int], bool], known: int, wanted: int, operations_each: float, chunk: int = 1
    ) -> int:
        """Find the largest size up to `wanted` that holds, as far as the budget allows. Sizes count whole chunks.

        `operations_each` estimates the cost of a try for each unit of its size. With 0, tries are cheap and unlimited.
        A loop mostly changes at a number that its code names, so those next to the largest are tried before bisection.
        """
        low, high = known, min(wanted, int(LONG_TRACE_OPERATIONS / operations_each)) if operations_each else wanted
        size, budget = high, self.operations_spent() + (LONG_TRACE_OPERATIONS if operations_each else math.inf)
        named = {number // chunk for frame in set(self.own.guards.escaped_in) for number in numbers_near(frame)}
        likely = max((number for number in named if number < high), default=0)
        while low < size and (low == known or self.operations_spent() < budget):
            with _without_garbage_collection():
                low, high = (size, high) if holds(size) else (low, size - 1)
            size = next((one for one in range(likely - 1, likely + 3) if low < one <= high), (low + high + 1) // 2)
        return low

    def _has_no_new_ops(self, length: int) -> bool:
        return rare_op_kinds(self.runs(length)) <= rare_op_kinds(self.own)

    def _operations(self, length: int) -> int:
        return self.runs(length).operations

    def _reach_of_last_iteration(self, length: int) -> int:
        """Return how many positions a doubling scan joins, if it takes no more iterations past this length."""
        return 2 * (bisect_left(range(length), self._operations(length), 1, key=self._operations) - 1)


@dataclass(frozen=True)
class _Watched:
    """Two runs with different trip counts, whose loop counters were symbols."""

    runs: Runs
    number: ValueNumbering
    fewer: Run
    more: Run
    context: int

    @property
    def _length(self) -> int:
        return self.more.guards.sizes[LENGTH]

    @property
    def are_counted(self) -> bool:
        """Whether every number that follows the iteration was a symbol, and the code did the same with symbols."""
        fewer, more = self.fewer.guards.counters, self.more.guards.counters
        plain = self.runs(self._length).logits
        if not (fewer and more and self.fewer.logits and self.more.logits and plain):
            return False
        steps = [[(type(node), node.origin) for node in walk(graph)] for graph in (plain, self.more.logits)]
        return fewer.concrete_numbers == more.concrete_numbers and steps[0] == steps[1]

    def length_changes(self) -> Iterator[Change]:
        """Yield the tests on the length that both runs make in a loop, and that change only for longer texts."""
        for line, comparison, difference in self.fewer.guards.loop_tests & self.more.guards.loop_tests:
            answers = outcomes(comparison, difference, 1, self.context + 1)
            is_periodic = difference.has(sympy.floor, sympy.ceiling) and len(set(answers[1 : self._length + 1])) > 1
            later = np.flatnonzero(answers[self._length :] != answers[min(self._length, self.context)])
            if len(later) and not is_periodic:
                yield Change(self._length + int(later[0]), line)

    def counter_changes(self, period: int | None) -> Iterator[Change]:
        """Yield the uses of a counter that leave their pattern on a later iteration.

        `period` is the number of positions that an iteration of the rolled loop takes, or None if it is not rolled.
        """
        fewer, more = self.fewer.guards.counters, self.more.guards.counters
        assert fewer and more
        for use in more.uses if self.more.logits else ():
            if fewer.iterations.get(use.loop) == more.iterations[use.loop]:
                continue  # This loop's iterations do not follow the length.
            if use.comparison or period or use.formula.has(sympy.floor, sympy.ceiling, sympy.Min, sympy.Max):
                counts = _by_length(more.counts[use.loop], self.context)
                length = min(_irregular_lengths(use, counts, period or 1, more.iterations[use.loop]), default=None)
                if length is not None and not self._is_harmless(use):
                    yield Change(length, use.line)

    def _is_harmless(self, test: Use) -> bool:
        """Return whether the other outcome gives the same graph, as with `if t % 32 == 0: state = state.detach()`."""
        inverted = self.runs(self._length, Counters(inverted=test)) if test.comparison else None
        if not (inverted and inverted.logits and inverted.guards.counters and self.more.logits):
            return False
        asks_no_more = inverted.guards.counters.uses.keys() <= self.more.guards.counters.uses.keys()  # type: ignore[union-attr]
        return asks_no_more and self.number(inverted.logits) == self.number(self.more.logits)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the cycle collector, which would spend a fifth of a long trace on nodes that are all still in use."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _by_length(formula: Size, context: int) -> np.ndarray:
    with np.errstate(all="ignore"):
        values = values_of(formula, {BATCH: 1, LENGTH: np.arange(context + 1.0)})
    return np.nan_to_num(np.broadcast_to(values, context + 1), neginf=0).clip(0).astype(np.int64)


def _irregular_lengths(use: Use, counts: np.ndarray, period: int, seen: int) -> Iterator[int]:
    """Yield the lengths at which a use leaves the pattern of the iterations seen. `counts` has the trip counts."""
    context, is_test = len(counts) - 1, bool(use.comparison)
    in_iterations = max(int(counts[min(2 * period, context)] - counts[min(period, context)]), 1)

    def values(iterations: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
        with np.errstate(all="ignore"):
            found = values_of(
                use.formula, {ITERATION: iterations.astype(float), LENGTH: np.float64(1) * lengths, BATCH: 1}
            )
            found = getattr(operator, use.comparison)(found, 0) if is_test else found
        return np.broadcast_to(found, iterations.shape).astype(float)

    if not has(use.formula, LENGTH):
        for iteration in _breaks(values(np.arange(counts.max()), context), in_iterations, seen, is_test):
            yield int(np.argmax(counts > iteration))
        return
    # One such as `t == length - 1` must treat the first, the middle and the last iteration alike at every length.
    starts = np.flatnonzero(np.diff(counts, prepend=0) > 0)
    for lengths in (starts, starts[1:] - 1):
        for iterations in (0 * lengths, counts[lengths] // 2, counts[lengths] - 1):
            yield from (
                int(starts[place]) for place in _breaks(values(iterations, lengths), 2 * in_iterations, seen, is_test)
            )


def _breaks(values: np.ndarray, period: int, seen: int, is_test: bool) -> Iterator[int]:
    """Yield, for each place in the period, where the values first differ from how those that were seen would go on."""
    for first in range(period):
        own = values[first::period]
        known = max(len(range(first, seen, period)), 1 if is_test else _FITTED_ITERATIONS + 1)
        if len(own) > known:
            expected = own[known - 1] if is_test else _continued(own, known)
            wrong = np.flatnonzero(~np.isclose(own[known:], expected, rtol=1e-6, atol=1e-12))
            yield from (first + (known + int(place)) * period for place in wrong[:1])


def _continued(values: np.ndarray, known: int) -> np.ndarray:
    """Return the later values of the curve that rolling a loop fits to the known ones, or NaN if there is none."""
    try:
        curve = curve_through(
            {iteration: float(values[iteration]) for iteration in range(known - _FITTED_ITERATIONS, known)}, len(values)
        )
    except NoLoop:
        return np.array(np.nan)
    return evaluate(curve, {}).numpy()[known:]
