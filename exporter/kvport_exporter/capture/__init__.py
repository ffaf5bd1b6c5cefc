"""From a module to a graph: run it without values at a few sizes, and fit formulas to what differs.

The runs cost no arithmetic, so one of them is at the full context, and no length-dependent path stays unseen.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from kvport_exporter.capture.layer_rules import unpack_call
from kvport_exporter.capture.merge import Diverges, merge
from kvport_exporter.capture.recorder import Decisions, Point, run
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir.node import Node, Op, rewrite
from kvport_exporter.ir.real_parts import without_complex
from kvport_exporter.ir.simplify import simplify

_ROWS = (2, 5, 3, 4)
_ROUTED = (3, 4, 9, 6)
_SHORT = (11, 13, 17)  # Primes, which the model's own sizes seldom are multiples of.


@dataclass(frozen=True)
class Trace:
    logits: Node
    context: int
    """The graph holds up to this length."""


class Tracer:
    def __init__(self, module: nn.Module, context: int, batched: bool) -> None:
        self._module = module
        self._context = context
        self._rows = _ROWS if batched else (1,) * len(_ROWS)
        self._short = _SHORT if context > _SHORT[-1] else tuple(range(context - 3, context))
        self._decisions = Decisions()
        self._forks: set[str] = set()
        self._trace: Trace | None = None
        self._runs: dict[Point, list[Node]] = {}

    @property
    def assumptions(self) -> list[str]:
        """The lines where the model's code asked for a value that depends on the ids."""
        return sorted(self._forks | self._decisions.numbers)

    @property
    def changes_path(self) -> bool:
        """Whether the code does one thing for short inputs, and another from some length on."""
        try:
            return self.any_length().context < self._context
        except Unsupported:
            return False

    def any_length(self) -> Trace:
        """Where the code changes its path, this holds up to there."""
        self._trace = self._trace or self._from_short_lengths()
        return self._trace

    def _from_short_lengths(self) -> Trace:
        if self._short[0] < 2:
            raise Unsupported("the context is too short to trace at several lengths")
        self._merge(self._short)
        holds, fails = self._short[-1], self._context + 1
        length = self._context
        while fails - holds > 1:
            try:
                graph, holds = self._merge((*self._short, length)), length
            except Diverges:
                fails = length
            length = (holds + fails) // 2
        if holds == self._short[-1]:
            self._merge((*self._short, holds + 1))  # Raises, with the place.
        return Trace(_finish(graph), holds)

    def long_path(self) -> Trace:
        """The path that the code takes near the full context, which often serves shorter lengths too."""
        return Trace(_finish(self._merge([self._context - back for back in (5, 3, 2, 0)])), self._context)

    def fixed_window(self) -> Trace:
        return Trace(_finish(self._merge([self._context] * 2)), self._context)

    def _merge(self, lengths: tuple[int, ...] | list[int]) -> Node:
        points = [Point(*sizes) for sizes in zip(self._rows, lengths, _ROUTED, strict=False)]
        if not self._runs:
            self._settle_branches(Point(self._rows[0], max(self._short[0], 1), _ROUTED[0]))
        try:
            return merge([self._run(point) for point in points], points)
        except Diverges as error:
            if self._decisions.numbers:
                lines = ", ".join(sorted(self._decisions.numbers))
                raise Diverges(f"{error}, or with a number that {lines} reads from a tensor") from error
            raise

    def _run(self, point: Point) -> list[Node]:
        if point not in self._runs:
            try:
                self._runs[point] = run(self._module, point, self._decisions)
            except Unsupported:
                raise
            except Exception as error:  # The model's own code may raise anything.
                raise Diverges(f"tracing {point.length} tokens failed with {type(error).__name__}: {error}") from error
        return self._runs[point]

    def _settle_branches(self, point: Point) -> None:
        """Take the side of each branch on values that does more work: skipping it is what such branches are for."""
        branches, tried = self._decisions.branches, set()
        best = self._outcome(point)
        while line := next((line for line in reversed(branches) if line not in tried), None):
            tried.add(line)
            branches[line] = not branches[line]
            other = self._outcome(point)
            if best.steps and other.steps and best.steps != other.steps:  # And so no mere check or warning.
                self._forks.add(line)
            if other.work > best.work:
                best = other
            else:
                branches[line] = not branches[line]

    def _outcome(self, point: Point) -> "_Outcome":
        self._decisions.asked = 0
        try:
            nodes = run(self._module, point, self._decisions)
        except Exception:
            return _Outcome([], self._decisions.asked)
        return _Outcome([(node.op, node.origin) for node in nodes], 0)


class _Outcome(NamedTuple):
    steps: list[tuple[Op, str]]
    """None at all if the run failed."""
    branches_before_failing: int

    @property
    def work(self) -> tuple[int, int]:
        return len(self.steps), self.branches_before_failing


def _finish(graph: Node) -> Node:
    return simplify(rewrite(simplify(without_complex(graph)), unpack_call))
