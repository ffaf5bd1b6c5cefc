"""Traces a module into graphs that together cover every length.

The module runs on tensors that have no values, and whose batch size and length are symbols:

    x = embed(ids) + table[: ids.shape[1]]          %1: [B, T, 32] = Take(x=weight[90, 32], axis=0, indices=%0)
    if ids.shape[1] > 300:                          %2: [T, 32] = Narrow(x=weight[512, 32], axis=0, start=0, stop=T)
        x = x * 2                                   %3: [B, T, 32] = Binary(kind=add, a=%1, b=%2)

The run notes each test that the code makes on a size, so this graph is known to hold up to 300 tokens. The next run is
at the first length that is left, 301, and so on until none is. Each is one *path* of the code.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import cycle
from traceback import walk_tb
from types import CodeType
from typing import NamedTuple

import numpy as np
from torch import nn

from kvport_exporter.capture.control_flow.branches import BranchExplorer
from kvport_exporter.capture.control_flow.extrapolation import LONG_TRACE_OPERATIONS, LoopExtrapolation
from kvport_exporter.capture.control_flow.merge import Diverges, merge
from kvport_exporter.capture.control_flow.paths import (
    FEW_LENGTHS,
    compared,
    rare_op_kinds,
    with_single_token,
)
from kvport_exporter.capture.control_flow.scan_loops import roll_loops
from kvport_exporter.capture.control_flow.specialize import at_fixed_length, on_lengths, paddings
from kvport_exporter.capture.readback.length_survey import survey
from kvport_exporter.capture.readback.reader import Answers
from kvport_exporter.capture.recorder import MAX_OPERATIONS, Run, run
from kvport_exporter.capture.symbolic.fitting import MANY_POINTS, Point
from kvport_exporter.capture.symbolic.frames import (
    failed_type_checks,
    failing_line,
    numbers_near,
    was_raised_by_a_slip,
    was_raised_on_purpose,
)
from kvport_exporter.capture.symbolic.guards import Guards, Lengths, Tests
from kvport_exporter.capture.symbolic.loop_counters import Counters
from kvport_exporter.capture.symbolic.patched_builtins import EXTREMES, TYPE_TESTS, PatchedBuiltins
from kvport_exporter.capture.trace import OtherPath, Trace
from kvport_exporter.errors import InternalError, Unsupported
from kvport_exporter.ir.complex_numbers import without_complex
from kvport_exporter.ir.graph import rewrite, walk
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Fourier, Scalar, kind_of
from kvport_exporter.ir.printing import dump_graph
from kvport_exporter.ir.simplify import drop_noop_layout, merge_layout, simplify
from kvport_exporter.ir.sizes import BATCH, LENGTH, has, values_of

MAX_PATHS = 32
_OWN_PATHS = 3
# Primes, which the model's own sizes seldom are multiples of, and neighbours, which few sizes of chunk tell apart.
_MERGED_LENGTHS: tuple[tuple[int, ...], ...] = ((17, 19, 23), (17, 18, 19), (37, 41, 43), (13, 14, 15))
_BATCHES = (2, 5, 3)
_ITERATIONS = (7, 11, 13)
_CHUNK_BITS = 12
_LONGEST_PERIOD, _PERIODS_TRIED = 64, 8
_SURVEYED_OPERATIONS = 30_000
_MAX_STRETCHES = 16
_OTHER_PATH_OPERATIONS = 100_000
"""A loop over positions is not followed further than this on a path that only long texts take."""


class TracerBug(InternalError, Unsupported):
    """The tracer's own code broke. It is reported as our bug, and the export goes on to the next plan."""


class _Rolled(NamedTuple):
    """The runs that were merged into a graph with its loops rolled."""

    graphs: list[Node]
    points: list[Point]
    chunk: int


@dataclass
class _Path:
    """The lengths at which the code runs the same operators, and one run among them."""

    lengths: Lengths
    run: Run

    @property
    def location(self) -> str:
        """The lines of the last tests that chose this path."""
        return ", ".join(dict.fromkeys(self.run.guards.lines[-2:]))


class Tracer:
    """Traces one module for lengths up to `context`, with a symbolic batch size if `batched`."""

    def __init__(self, module: nn.Module, context: int, batched: bool, cuts: set[Hashable] | None = None) -> None:
        """Tracers of one module may share `cuts`, the long runs that did not fit their loop. None is made twice."""
        self._cuts = set() if cuts is None else cuts
        self._module = module
        self._context = context
        self._batched = batched
        self._concrete_for = ""
        """The line that failed on symbolic sizes, if one did. The model then gets concrete sizes throughout."""
        self._patches = PatchedBuiltins(module)
        self._branches = BranchExplorer()
        self._tests: Tests = {}
        self._recursive: set[CodeType] = set()
        self._notable: set[int] = set()
        """Numbers in the code that took the length as a concrete number."""
        self._tried_at_every_length: set[Guards] = set()
        self._operations_spent = 0
        self._run = cache(self._new_run)

    def traces(self) -> list[Callable[[], Trace]]:
        """Return functions that each give a trace or raise Unsupported, the most promising first.

        They are the path of short prompts, the paths that serve most lengths, and then special forms of those: without
        padding, at the size of the longest FFT, with loops over chunks rolled, and with a single token's path, in case
        verification finds that it differs.
        """
        return self._traces

    @cached_property
    def _traces(self) -> list[Callable[[], Trace]]:
        try:
            first, *rest = (path for path in self._paths if path.run.logits)
        except Unsupported as error:
            return [partial(_raise, error)]
        ranked = [first, *sorted(rest, key=lambda path: -path.lengths.sum())]
        is_padded = bool(first.run.logits and paddings(first.run.logits))  # Then whole chunks count, however few.
        own = [
            path
            for path in ranked[:_OWN_PATHS]
            if path is first or path.lengths.sum() > 3 or (is_padded and path.lengths[FEW_LENGTHS:].any())
        ]
        traces: list[Callable[[], Trace]] = [cache(partial(self._trace, path)) for path in own]
        if is_padded:
            traces.append(cache(partial(_unpadded, traces[0])))
        if first.run.logits and any(isinstance(node, Fourier) for node in walk(first.run.logits)):
            traces.append(cache(partial(self._longest, [first, *rest][-1])))
        if first.run.looped:
            traces.append(cache(partial(self._in_chunks, first)))
        for single in (path for path in rest if not path.lengths[2:].any()):
            if not (other := self._other(single, first)).differs:
                traces.append(cache(partial(_with_path_of_one_token, traces[0], single.run, other.location)))
        return traces

    def fixed_window(self) -> Trace:
        """Return a trace for exactly the whole context, with every loop unrolled."""
        own = next((path for path in self._paths if path.lengths[self._context]), None)
        whole = self._run(self._context, 1)
        if own is None or not whole.logits:
            raise _failure(whole)
        if whole.looped and (place := self._extrapolation(own).test_on_the_length()):
            raise Unsupported(f"{place} tests the length inside a loop")
        for node in walk(whole.logits):  # In a padded text the length would be the context's. A roll only wraps by it.
            if kind_of(node) != "remainder" and any(
                isinstance(x, Scalar) and has(x.number, LENGTH) for x in node.inputs
            ):
                raise Unsupported(f"its logits depend on the length, through {node.location}")
        graph = rewrite(whole.logits, lambda node: node.with_sizes({LENGTH: self._context}))
        surveyed = []
        if own.run.guards.escapes and not own.run.looped:  # No guard shows where code with a concrete length changes.
            with suppress(Diverges):
                surveyed = [path for path in self._trace(own).others if (path.lengths & own.lengths).any()]
        return self._described(_finish(graph), own, own.lengths, surveyed)

    @cached_property
    def _paths(self) -> list[_Path]:
        """The paths of the code. If it cannot run on symbolic sizes, they are found with concrete ones."""
        paths = self._cover()
        if self._differs_when_short(paths) and self._patches.patch(paths[0].run.guards.tested_in, EXTREMES):
            self._run.cache_clear()
            paths = self._cover()
        errors = [path.run.error for path in paths if not path.run.logits and not _is_refused(path)]
        is_untraced = not any(path.run.logits for path in paths) and not isinstance(paths[0].run.error, Unsupported)
        if is_untraced or any(isinstance(error, TypeError) for error in errors):  # Such as a length used as a key.
            culprit = next((error for error in errors if isinstance(error, TypeError)), paths[0].run.error)
            self._concrete_for, self._branches = failing_line(culprit), BranchExplorer()
            self._run.cache_clear()
            paths = self._cover()
        if not any(path.run.logits for path in paths):
            raise _failure(paths[0].run)
        return paths

    def _differs_when_short(self, paths: list[_Path]) -> bool:
        """Return whether the shortest texts take a path of their own, which no shorter context could leave out."""
        first, *rest = paths
        return any(path.lengths[1:3].any() and self._other(path, first).differs for path in rest if first.run.logits)

    def _cover(self) -> list[_Path]:
        """Run the model at lengths that no earlier run holds for, until none is left."""
        left, length = np.arange(self._context + 1) > 0, min(_MERGED_LENGTHS[0][0], self._context)
        paths: list[_Path] = []
        for _ in range(MAX_PATHS):
            limit = max(30 * paths[0].run.operations, _OTHER_PATH_OPERATIONS) if paths else None
            found = self._new_run(length, _BATCHES[0], limit) if limit else self._run(length, _BATCHES[0])
            lengths = found.guards.holds & left
            lengths[length] = True
            if same := next((path for path in paths if self._same_graph(path.run, found)), None):
                same.lengths |= lengths
            else:
                paths.append(_Path(lengths, found))
            left &= ~lengths
            if not left.any() or (found.error and len(paths) == 1 and not was_raised_on_purpose(found.error)):
                break
            members = np.flatnonzero(left).tolist()
            # The shortest texts never enter a loop, and so could not stand for the other lengths of their path.
            typical = next((one for one in members if one >= _MERGED_LENGTHS[0][0]), members[-1])
            length = typical if paths[0].run.looped else members[0]
        unseen = replace(found, logits=None, error=Unsupported("too many paths"))
        return [*paths, _Path(left, unseen)] if left.any() else paths

    def _same_graph(self, a: Run, b: Run) -> bool:
        if not (a.logits and b.logits) or a.guards.escapes or b.guards.escapes:
            return False
        return self._branches.numbering(a.logits) == self._branches.numbering(b.logits)

    def _new_run(self, length: int, batch: int, limit: int = MAX_OPERATIONS, counters: Counters | None = None) -> Run:
        """Run the model at one length, and explore its branches.

        `batch` is for a batched run with concrete sizes. With `counters`, those of loops are symbols.
        """

        def attempt(answers: Answers) -> Run:
            guards = Guards(length, max(self._context, length), self._tests, self._recursive)
            known, guards.counters = len(self._recursive), counters
            sizes = (batch, length) if self._concrete_for else (BATCH, LENGTH)
            if self._concrete_for:
                guards.escapes[self._concrete_for] = LENGTH
                guards.exact = np.arange(len(guards.holds)) == length
                guards.same_iterations, guards.concrete_at = guards.exact.copy(), dict.fromkeys(guards.escapes)
            with self._patches.applied():
                result = run(self._module, (sizes[0] if self._batched else 1, sizes[1]), guards, answers, limit)
            failed_in = [frame for frame, _ in walk_tb(result.error.__traceback__)][-3:] if result.error else []
            self._notable.update(*map(numbers_near, {*guards.escaped_in, *failed_in}))
            is_outdated = self._patches.patch(guards.escaped_in) or len(self._recursive) > known
            is_outdated |= self._patches.patch(failed_type_checks(result.error), TYPE_TESTS)
            if is_outdated and counters:
                counters.concrete_numbers.clear()
            return attempt(answers) if is_outdated else result

        result = self._branches.explore(attempt)
        self._operations_spent += result.explored_operations
        for test, differences in result.guards.tests.items():
            self._tests.setdefault(test, set()).update(differences)
        return result

    def _trace(self, own: _Path) -> Trace:
        guards, graph = own.run.guards, own.run.logits
        assert graph is not None
        known, rolled = own.lengths & guards.exact if guards.escapes else own.lengths, None
        if known.sum() < min(own.lengths.sum(), 8):
            graph, known, rolled = self._generalised(own)
        rest, more = own.lengths & ~known, []
        if rolled:
            more = self._after_rolling(rolled, own)
        elif own.run.looped:
            more = self._extrapolation(own).of_few_iterations(rest)
        elif rest.any():
            more = self._surveyed(own, rest)
            can_join = rest[1] and more[0].differs and not (self._batched and self._concrete_for)
            if can_join and (single := self._run(1, _BATCHES[0]).logits):
                graph, known = with_single_token(graph, single, more[0].location), known.copy()
                known[1], more[0].lengths[1] = True, False
                more = [path for path in more if path.lengths.any()]
        return self._described(_finish(on_lengths(graph, known)), own, known, more)

    def _surveyed(self, own: _Path, rest: Lengths) -> list[OtherPath]:
        """Survey the lengths that a graph does not hold, and return them as paths, that of the shortest first.

        Verification runs only the ends of a path. So lengths share one only if they run the same ops from the same
        lines, and, unless the gaps are many, have no gap between them.
        """
        limit = max(30 * own.run.operations, _OTHER_PATH_OPERATIONS)
        batches = (1, _BATCHES[0]) if self._batched and self._concrete_for else _BATCHES[:1]
        members, every = np.flatnonzero(rest), np.arange(len(rest))
        verdicts: dict[int, list[OtherPath]] = {}

        def behaviour(number: int) -> Hashable:
            length = int(members[number - 1])
            paths = [_Path(every == length, self._new_run(length, batch, limit)) for batch in batches]
            verdicts[length] = [self._other(path, own) for path in paths if not _is_refused(path)]
            ops = frozenset((type(x), x.origin) for path in paths if path.run.logits for x in walk(path.run.logits))
            return any(verdict.differs for verdict in verdicts[length]), ops

        tries = max(_SURVEYED_OPERATIONS // (own.run.operations + 100) // 4, 4)
        stretches = np.cumsum(np.diff(members, prepend=-1) > 1)
        stretches = stretches if stretches[-1] <= _MAX_STRETCHES else np.zeros_like(stretches)
        notable = [
            *np.searchsorted(members, sorted(self._notable & set(every.tolist()))),
            *np.flatnonzero(np.diff(stretches)),
        ]
        classes = survey(behaviour, len(members), tries, [int(number) + 1 for number in notable])[1:]
        found = []
        for kind, stretch in dict.fromkeys(zip(classes.tolist(), stretches.tolist(), strict=True)):
            lengths = members[(classes == kind) & (stretches == stretch)]
            seen = [one for length in members[classes == kind].tolist() for one in verdicts.get(length, ())]
            path = OtherPath(np.isin(every, lengths), ", ".join(own.run.guards.escapes), any(x.differs for x in seen))
            found.append(replace(path, verified_to=int(lengths[-1])) if any(x.verified_to for x in seen) else path)
        return found

    def _generalised(self, own: _Path) -> tuple[Node, Lengths, _Rolled | None]:
        """Merge several runs of a path on which the length escaped.

        Return the graph, the lengths that it holds for, and its runs if it has rolled loops.
        """
        members = np.flatnonzero(own.lengths).tolist()
        choices = [
            lengths for lengths in _MERGED_LENGTHS if lengths[-1] <= members[-1] and own.lengths[[*lengths]].all()
        ]
        failures = []
        for lengths in choices or [tuple(members[:23][-3:])]:
            try:
                graph, known, rolled = self._merged(own, lengths)
            except Diverges as error:
                failures.append(error)
            else:
                is_partial = not own.run.looped and own.lengths.sum() > 2 * known.sum() + 8
                return (self._merged_in_blocks(own) if is_partial else None) or (graph, known, rolled)
        if self._recursive and own.run.logits:
            length = own.run.guards.sizes[LENGTH]
            return at_fixed_length(own.run.logits, length), np.arange(len(own.lengths)) == length, None
        raise failures[0]

    def _merged(self, own: _Path, lengths: tuple[int, ...]) -> tuple[Node, Lengths, _Rolled | None]:
        """Merge the runs at these lengths, and survey the other lengths for whether they agree."""
        graphs, points, loops = map(list, zip(*map(self._rolled, lengths, cycle(_BATCHES)), strict=True))
        graph = merge(graphs, points)
        if any(loops):
            return graph, own.lengths, _Rolled(graphs, points, 1)
        guards, number = own.run.guards, self._branches.numbering
        candidates = own.lengths & (guards.same_iterations if own.run.looped and not guards.concrete_at else True)
        if not candidates[[*lengths]].all():
            candidates = own.lengths
        limit = own.run.operations + 100
        longest = lengths[-1], graph

        def agrees_alone(length: int) -> bool:
            """Raise Diverges if a single sequence runs otherwise, as with a test such as `ids.numel() == 99`."""
            if self._batched and self._concrete_for and len(lengths) < MANY_POINTS:
                alone = [self._rolled(one, 1) for one in lengths] + [self._rolled(length, 1, limit)]
                merge([found for found, _, _ in alone], [point for _, point, _ in alone])
            return True

        def agrees(length: int) -> bool:
            """Return whether a run at this length fits the graph. Only a longer one may change it, by extending a
            table.
            """
            nonlocal longest
            with suppress(Unsupported):
                if candidates[length] and agrees_alone(length):
                    other, point, _ = self._rolled(length, _BATCHES[0], limit)
                    if len(lengths) == MANY_POINTS:
                        return number(_at_sizes(graph, point)) == number(_at_sizes(other, point))
                    merged = merge([*graphs, other], [*points, point])
                    longest = max(longest, (length, merged), key=lambda found: found[0])
                    return length > lengths[-1] or number(merged) == number(graph)
            return False

        last, tries = int(np.flatnonzero(candidates)[-1]), max(_SURVEYED_OPERATIONS // limit, 4)
        classes = np.pad(survey(agrees, last, tries, [lengths[1], *self._notable]), (0, self._context - last), "edge")
        known = candidates & (classes == classes[lengths[1]])
        if last <= tries and known[1:].all():
            self._tried_at_every_length.add(guards)
        return longest[1], known, None

    def _merged_in_blocks(self, own: _Path) -> tuple[Node, Lengths, None] | None:
        """Merge runs that are far apart, which shows a size that counts whole blocks, as `length // 8` does."""
        members = np.flatnonzero(own.lengths)
        odd = members[(members % 2 == 1) & (members >= _MERGED_LENGTHS[0][0])]  # At a whole block a slice is a no-op.
        if len(odd) < 2 * MANY_POINTS:
            return None
        lengths = odd[
            np.geomspace(1, len(odd) - MANY_POINTS, MANY_POINTS).astype(int) + np.arange(MANY_POINTS)
        ].tolist()
        with suppress(Diverges):
            graph, known, _ = self._merged(own, tuple(lengths))
            if (known == own.lengths)[lengths[0] :].all():
                return graph, known, None
        return None

    def _longest(self, own: _Path) -> Trace:
        """Trace the longest texts. An FFT's size is often the next power of two, and theirs does for every text."""
        longest = max(int(np.flatnonzero(own.lengths)[-1]) - 1, 1)  # At the very end, a slice of a table is a no-op.
        graphs, points, _ = zip(*map(self._rolled, range(max(longest - 2, 1), longest + 1), _BATCHES), strict=True)
        shorter = own.lengths & ~self._run(longest, _BATCHES[0]).guards.exact
        more = [OtherPath(shorter, ", ".join(own.run.guards.escapes))] if shorter.any() else []
        return self._described(_finish(merge(graphs, points)), own, np.arange(len(shorter)) > 0, more)

    def _in_chunks(self, first: _Path) -> Trace:
        """Trace with each loop over chunks rolled. That holds for whole chunks, and a cache serves other lengths."""
        start = self._next_longer_loop(first.run.guards.sizes[LENGTH])
        chunk = self._next_longer_loop(start) - start
        # A loop over positions may repeat only every few iterations, as with `if t % 4 == 0`.
        periods = sorted(number for number in self._notable if 1 < number <= _LONGEST_PERIOD)[:_PERIODS_TRIED]
        if chunk == 1 and self._has_no_period():
            periods = []
        budget = self._operations_spent + LONG_TRACE_OPERATIONS
        for size in periods if chunk == 1 else [chunk]:
            if self._operations_spent > budget:
                break
            with suppress(Diverges):
                return self._rolled_by(size, first, _ITERATIONS if chunk > 1 or size > 4 else _MERGED_LENGTHS[2])
        raise Diverges(f"the loop at {', '.join(first.run.guards.escapes)} does not do the same on every iteration")

    def _has_no_period(self) -> bool:
        """Return whether the first trace already holds for more positions than any period that would be tried."""
        with suppress(Unsupported):
            trace, end = self._traces[0](), min(2 * _LONGEST_PERIOD, self._context) + 1
            return bool(trace.lengths[1:end].all()) and not any(one.lengths[:end].any() for one in trace.others)
        return False

    def _rolled_by(self, chunk: int, first: _Path, counts: tuple[int, ...]) -> Trace:
        runs = []
        for iterations, batch in zip(counts, _BATCHES, strict=True):
            runs.append(self._rolled(iterations * chunk, batch, chunk=chunk))
            if not runs[-1][2] or chunk > self._context:
                raise Diverges("no loop was found")
        graphs, points, _ = zip(*runs, strict=True)
        whole = np.arange(self._context + 1) % chunk == 0
        whole[0] = False
        graph, full = merge(graphs, points), self._run(counts[0] * chunk, _BATCHES[0])
        differs = not rare_op_kinds(first.run) <= rare_op_kinds(full)  # The last chunk may be short.
        rest = OtherPath(first.lengths & ~whole, ", ".join(first.run.guards.escapes), differs, more_iterations=True)
        later = self._after_rolling(_Rolled(list(graphs), list(points), chunk), first)
        return self._described(_finish(graph), first, whole, [rest, *later])

    def _extrapolation(self, own: _Path) -> LoopExtrapolation:
        def runs(length: int, counters: Counters | None = None) -> Run:
            return self._new_run(length, _BATCHES[0], counters=counters) if counters else self._run(length, _BATCHES[0])

        return LoopExtrapolation(
            runs,
            self._branches.numbering,
            own.run,
            self._context,
            bool(self._recursive),
            lambda: self._operations_spent,
        )

    def _after_rolling(self, rolled: _Rolled, own: _Path) -> list[OtherPath]:
        def agrees(length: int) -> bool:
            if (cut := (lengths, rolled.chunk, length)) not in self._cuts:
                with suppress(Unsupported):
                    graph, point, _ = self._rolled(length, _BATCHES[0], 2 * LONG_TRACE_OPERATIONS, rolled.chunk)
                    merge([*rolled.graphs, graph], [*rolled.points, point])
                    return True
            self._cuts.add(cut)
            return False

        lengths = rolled.points[0][LENGTH], rolled.points[-1][LENGTH]
        return self._extrapolation(own).of_rolled_loop(lengths, rolled.chunk, agrees)

    def _next_longer_loop(self, length: int) -> int:
        """Return the next length that takes more operations."""
        known = self._run(length, _BATCHES[0])
        limit = known.operations

        def takes_more(other: int) -> bool:
            return self._new_run(other, _BATCHES[0], limit).operations > limit

        changes = length + np.flatnonzero(~known.guards.same_iterations[length:])
        if len(changes) and takes_more(int(changes[0])):
            return int(changes[0])
        step = next((1 << bits for bits in range(_CHUNK_BITS) if takes_more(length + (1 << bits))), None)
        if step is None:
            raise Diverges("no loop over chunks was found")
        return bisect_left(range(length + step), True, length + step // 2 + 1, key=takes_more)

    def _rolled(self, length: int, batch: int, limit: int = MAX_OPERATIONS, chunk: int = 1) -> tuple[Node, Point, int]:
        """Run at one length and roll the loops. Return the graph, the run's sizes and the number of loops."""
        batch = batch if self._batched and self._concrete_for else _BATCHES[0]
        found = self._run(length, batch) if limit == MAX_OPERATIONS else self._new_run(length, batch, limit)
        if not found.logits:
            raise Diverges(str(_failure(found)))
        graph, loops = roll_loops(without_complex(found.logits), length, chunk)
        return graph, {BATCH: batch, LENGTH: length}, loops

    def _described(self, graph: Node, own: _Path, known: Lengths, more: list[OtherPath]) -> Trace:
        """Make the trace of a graph, with the code's other paths and with what was proven and assumed."""
        paths = [path for path in self._paths if path is not own and not _is_refused(path)]
        others = [self._other(path, own) for path in paths]
        elsewhere = {line for path in paths for line in path.run.forks} - own.run.forks
        for path, other in zip(paths, list(others), strict=True):
            if other.differs and path.run.logits and not path.lengths[2:].any():
                graph, known = _finish(with_single_token(graph, path.run.logits, other.location)), known | path.lengths
                others = [one for one in others if one is not other]
                elsewhere -= path.run.forks
        forks = sorted(set(self._branches.forks.values()) - elsewhere)
        taken = np.logical_or.reduce([path.lengths for path in self._paths if not _is_refused(path)])
        context = int(np.flatnonzero(taken)[-1])
        branches = self._branches
        lines = {
            "is a shortcut, which changes no result and is left out": branches.shortcuts,
            "tests for values that the operators before it cannot give, and is left out": branches.never_taken,
            "depends on the tokens, and the file holds both its sides": set(forks),
        }
        proven = [f"The branch at {', '.join(sorted(places))} {what}." for what, places in lines.items() if places]
        guards, assumed = own.run.guards, []
        places = guards.concrete_at or ({} if own.run.looped else guards.escapes)
        if places and guards not in self._tried_at_every_length:
            assumed.append(
                f"The code at {', '.join(list(places)[:3])} takes the length as a plain number, and does with every "
                "length what it does with those that were traced and verified."
            )
        if own.run.looped and any(path.more_iterations for path in more):
            assumed.append(
                f"The loop at {', '.join(list(guards.escapes)[:3])} goes on as in the iterations that were traced and "
                "verified."
            )
        return Trace(graph, context, known, others + more, own.run.looped, list(guards.escapes), forks, proven, assumed)

    def _other(self, path: _Path, own: _Path) -> OtherPath:
        return compared(path.run, own.run, path.lengths, path.location or own.location, self._branches.numbering)


def _at_sizes(graph: Node, point: Point) -> Node:
    return simplify(rewrite(graph, lambda node: node.with_sizes(point)), (drop_noop_layout, merge_layout))


def _raise(error: Unsupported) -> Trace:
    raise error


def _is_refused(path: _Path) -> bool:
    """Return whether the model itself rejects the path's lengths, so that there is nothing to agree with."""
    return path.run.error is not None and was_raised_on_purpose(path.run.error)


def _failure(failed: Run) -> Unsupported:
    error = failed.error
    if isinstance(error, Unsupported):
        return error
    tracing, cause = f"tracing {failed.guards.sizes[LENGTH]} tokens", f"{type(error).__name__}: {error}"
    if error and was_raised_by_a_slip(error):
        failure: Unsupported = TracerBug(f"{tracing} met a bug in kvport ({cause}), which you may report")
    else:
        failure = Unsupported(f"{tracing} failed with {cause}")
    failure.__cause__ = error
    return failure


def _unpadded(traced: Callable[[], Trace]) -> Trace:
    """Specialize a trace to the lengths that fill their last chunk.

    With the padding, all layers up to its removal would seem to mix positions.
    """
    trace = traced()
    whole, places = trace.lengths.copy(), paddings(trace.logits)
    for size in places:
        whole[1:] &= values_of(size, {LENGTH: np.arange(1.0, len(whole))}) == 0
    if not (places and whole.any()):
        return trace
    padded = OtherPath(trace.lengths & ~whole, next(iter(places.values())), more_iterations=True)
    graph = _finish(on_lengths(trace.logits, whole))
    return replace(trace, logits=graph, lengths=whole, others=[*trace.others, padded])


def _with_path_of_one_token(traced: Callable[[], Trace], single: Run, location: str) -> Trace:
    """Add the path that a single token takes to a trace, which would otherwise leave it to verification."""
    trace = traced()
    assert single.logits
    graph, lengths = _finish(with_single_token(trace.logits, single.logits, location)), trace.lengths.copy()
    lengths[1] = True
    return replace(trace, logits=graph, lengths=lengths, others=[one for one in trace.others if one.lengths[2:].any()])


def _finish(graph: Node) -> Node:
    return dump_graph("traced", simplify(without_complex(graph)))
