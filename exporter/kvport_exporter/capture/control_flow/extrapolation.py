"""How far a loop goes on as it began. A loop is traced for a few turns, and a context may take thousands.

Two more runs, with different numbers of turns and with symbols for the counters, show what could change later:

- a test or a formula of a counter, which is then computed for every turn of the context;
- a test on the length inside the loop, which is computed for every length;
- a plain number that follows the turn. Nothing is known of it, so the longest text is traced.
"""

import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import sympy

from kvport_exporter.capture.control_flow.paths import kinds_of_step
from kvport_exporter.capture.control_flow.strands import NoLoop, curve_through
from kvport_exporter.capture.recorder import Run
from kvport_exporter.capture.symbolic.guards import Lengths, outcomes
from kvport_exporter.capture.symbolic.loop_counters import TURN, Counters, Use
from kvport_exporter.capture.symbolic.value_numbering import Numbering
from kvport_exporter.capture.trace import OtherPath
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.sizes import BATCH, LENGTH, Size, has, values_of

_VERIFIED_TURNS, _FITTED_TURNS = 3, 4
LONG_TRACE_OPERATIONS = 40_000
"""The budget for tracing long texts, of ten seconds or so."""


class Change(NamedTuple):
    """From this length on, the loop may not do what it did on the turns that were traced."""

    length: int
    location: str


class Runs(Protocol):
    def __call__(self, length: int, counters: Counters | None = None) -> Run: ...


@dataclass(frozen=True)
class LaterTurns:
    """Finds the lengths at which the loops of a run may not go on as they began."""

    runs: Runs
    number: Numbering
    own: Run
    context: int
    is_recursive: bool
    operations_spent: Callable[[], int]
    """Gives the number of operations that all runs of the model have taken so far."""

    def of_rolled_loop(self, lengths: tuple[int, int], chunk: int, agrees: Callable[[int], bool]) -> list[OtherPath]:
        """For a graph that was merged from these lengths. `agrees` traces another length, and compares its graph."""
        seen = lengths[-1]
        if seen >= self.context:
            return []
        watched = self._watch(lengths)
        changes = list(watched.length_changes())
        if watched.are_counted:
            return self._paths([*changes, *watched.counter_changes(chunk)])
        last = min([self.context, *(change.length - 1 for change in changes)])
        wanted, each = math.ceil(last / chunk), watched.more.explored_operations * chunk / seen
        reach = self._longest_that(lambda turns: agrees(turns * chunk), seen // chunk, wanted, each)
        return self._paths([*changes, Change(reach * chunk + 1, self._place)])

    def of_few_turns(self, rest: Lengths) -> list[OtherPath]:
        """For a graph that holds one number of turns. Verification must show that more go on with its recurrence."""
        lengths = self._with_more_iterations()
        verified_to = 2 * lengths[-1] - lengths[-2] if len(lengths) == _VERIFIED_TURNS else self.context
        changes = [Change(length, self._place) for length in lengths if not self._has_no_new_steps(length)]
        if len(lengths) > 1:
            watched = self._watch(lengths[-2:])
            changes += watched.length_changes()
            if watched.are_counted and not self.is_recursive:
                changes += watched.counter_changes(None)
            elif self.is_recursive or lengths[-1] >= 1.9 * lengths[-2]:  # Each turn doubles the reach.
                reach = self._longest_that(self._has_no_new_steps, lengths[-1], self.context, 0)
                if self._operations(reach // 2) >= self._operations(reach):
                    reach, verified_to = min(reach, self._reach_of_last_turn(reach)), self.context
                changes.append(Change(reach + 1, self._place))
            else:
                each, verified_to = watched.more.explored_operations / lengths[-1], self.context
                reach = self._longest_that(self._has_no_new_steps, lengths[-1], self.context, each)
                changes.append(Change(reach + 1, self._place))
        more = [OtherPath(rest, self._place, more_iterations=True, verified_to=verified_to)] if rest.any() else []
        return more + self._paths(changes)

    def test_on_the_length(self) -> str | None:
        """The line of a test inside a loop that comes out otherwise for long texts, if there is one."""
        lengths = self._with_more_iterations()
        return (
            next((change.location for change in self._watch(lengths[-2:]).length_changes()), None)
            if lengths[1:]
            else None
        )

    @property
    def _place(self) -> str:
        return ", ".join(self.own.guards.escapes)

    def _paths(self, changes: list[Change]) -> list[OtherPath]:
        every = np.arange(self.context + 1)
        return [OtherPath(every >= length, place, differs=True) for length, place in changes if length <= self.context]

    def _watch(self, lengths: Sequence[int]) -> "_Watched":
        fewer, more = (self.runs(length, Counters()) for length in lengths)
        return _Watched(self.runs, self.number, fewer, more, self.context)

    def _with_more_iterations(self) -> list[int]:
        """The run's own length, and the next lengths of the context at which its loops take more turns."""
        lengths = [self.own.guards.sizes[LENGTH]]
        while len(lengths) < _VERIFIED_TURNS:
            later = np.flatnonzero(~self.runs(lengths[-1]).guards.same_turns[lengths[-1] : self.context + 1])
            if not len(later):
                break
            lengths.append(lengths[-1] + int(later[0]))
        return lengths

    def _longest_that(self, holds: Callable[[int], bool], known: int, wanted: int, operations_each: float) -> int:
        """Find by bisection the largest size up to `wanted` that holds, as far as the budget allows.

        `operations_each` estimates the cost of a try for each unit of its size. With 0, tries are cheap and unlimited.
        """
        low, high = known, min(wanted, int(LONG_TRACE_OPERATIONS / operations_each)) if operations_each else wanted
        size, budget = high, self.operations_spent() + (LONG_TRACE_OPERATIONS if operations_each else math.inf)
        while low < size and self.operations_spent() < budget:
            low, high = (size, high) if holds(size) else (low, size - 1)
            size = (low + high + 1) // 2
        return low

    def _has_no_new_steps(self, length: int) -> bool:
        return kinds_of_step(self.runs(length)) <= kinds_of_step(self.own)

    def _operations(self, length: int) -> int:
        return self.runs(length).operations

    def _reach_of_last_turn(self, length: int) -> int:
        """How many positions a doubling scan joins, if it has stopped taking more turns by this length."""
        return 2 * (bisect_left(range(length), self._operations(length), 1, key=self._operations) - 1)


@dataclass(frozen=True)
class _Watched:
    """Two runs with different numbers of turns, whose counters were symbols."""

    runs: Runs
    number: Numbering
    fewer: Run
    more: Run
    context: int

    @property
    def _length(self) -> int:
        return self.more.guards.sizes[LENGTH]

    @property
    def are_counted(self) -> bool:
        """Whether every number that follows the turn was a symbol, and the code did the same with symbols."""
        fewer, more = self.fewer.guards.counters, self.more.guards.counters
        plain = self.runs(self._length).logits
        if not (fewer and more and self.fewer.logits and self.more.logits and plain):
            return False
        steps = [[(type(node), node.origin) for node in walk(graph)] for graph in (plain, self.more.logits)]
        return fewer.plain_numbers == more.plain_numbers and steps[0] == steps[1]

    def length_changes(self) -> Iterator[Change]:
        """Tests inside a loop that both runs make, and that come out otherwise only for longer texts than theirs."""
        for line, comparison, difference in self.fewer.guards.loop_tests & self.more.guards.loop_tests:
            answers = outcomes(comparison, difference, 1, self.context + 1)
            is_periodic = difference.has(sympy.floor, sympy.ceiling) and len(set(answers[1 : self._length + 1])) > 1
            later = np.flatnonzero(answers[self._length :] != answers[min(self._length, self.context)])
            if len(later) and not is_periodic:
                yield Change(self._length + int(later[0]), line)

    def counter_changes(self, period: int | None) -> Iterator[Change]:
        """`period` is the number of positions that a turn of the rolled loop takes, or None if it is not rolled."""
        fewer, more = self.fewer.guards.counters, self.more.guards.counters
        assert fewer and more
        for use in more.uses if self.more.logits else ():
            if fewer.turns.get(use.loop) == more.turns[use.loop]:
                continue  # This loop's turns do not follow the length.
            if use.comparison or period or use.formula.has(sympy.floor, sympy.ceiling, sympy.Min, sympy.Max):
                counts = _by_length(more.counts[use.loop], self.context)
                length = min(_irregular_lengths(use, counts, period or 1, more.turns[use.loop]), default=None)
                if length is not None and not self._is_harmless(use):
                    yield Change(length, use.line)

    def _is_harmless(self, test: Use) -> bool:
        """Whether the other answer gives the same graph, as with `if t % 32 == 0: state = state.detach()`."""
        inverted = self.runs(self._length, Counters(inverted=test)) if test.comparison else None
        if not (inverted and inverted.logits and inverted.guards.counters and self.more.logits):
            return False
        asks_no_more = inverted.guards.counters.uses.keys() <= self.more.guards.counters.uses.keys()  # type: ignore[union-attr]
        return asks_no_more and self.number(inverted.logits) == self.number(self.more.logits)


def _by_length(formula: Size, context: int) -> np.ndarray:
    with np.errstate(all="ignore"):
        values = values_of(formula, {BATCH: 1, LENGTH: np.arange(context + 1.0)})
    return np.nan_to_num(np.broadcast_to(values, context + 1), neginf=0).clip(0).astype(np.int64)


def _irregular_lengths(use: Use, counts: np.ndarray, period: int, seen: int) -> Iterator[int]:
    """The lengths at which a use leaves the pattern of the turns that were seen. `counts` has each length's turns."""
    context, is_test = len(counts) - 1, bool(use.comparison)
    in_turns = max(int(counts[min(2 * period, context)] - counts[min(period, context)]), 1)

    def values(turns: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
        with np.errstate(all="ignore"):
            found = values_of(use.formula, {TURN: turns.astype(float), LENGTH: np.float64(1) * lengths, BATCH: 1})
            found = getattr(operator, use.comparison)(found, 0) if is_test else found
        return np.broadcast_to(found, turns.shape).astype(float)

    if not has(use.formula, LENGTH):
        for turn in _breaks(values(np.arange(counts.max()), context), in_turns, seen, is_test):
            yield int(np.argmax(counts > turn))
        return
    # One such as `t == length - 1` must treat the first, the middle and the last turn alike at every length.
    starts = np.flatnonzero(np.diff(counts, prepend=0) > 0)
    for lengths in (starts, starts[1:] - 1):
        for turns in (0 * lengths, counts[lengths] // 2, counts[lengths] - 1):
            yield from (int(starts[place]) for place in _breaks(values(turns, lengths), 2 * in_turns, seen, is_test))


def _breaks(values: np.ndarray, period: int, seen: int, is_test: bool) -> Iterator[int]:
    """For each place in the period, where the values first differ from how those that were seen would go on."""
    for first in range(period):
        own = values[first::period]
        known = max(len(range(first, seen, period)), 1 if is_test else _FITTED_TURNS + 1)
        if len(own) > known:
            expected = own[known - 1] if is_test else _continued(own, known)
            wrong = np.flatnonzero(~np.isclose(own[known:], expected, rtol=1e-6, atol=1e-12))
            yield from (first + (known + int(place)) * period for place in wrong[:1])


def _continued(values: np.ndarray, known: int) -> np.ndarray:
    """The later values of the curve that rolling a loop fits to the known ones, or NaN if there is none."""
    try:
        curve = curve_through({turn: float(values[turn]) for turn in range(known - _FITTED_TURNS, known)}, len(values))
    except NoLoop:
        return np.array(np.nan)
    return evaluate(curve, {}).numpy()[known:]
