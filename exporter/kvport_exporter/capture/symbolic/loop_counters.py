"""Makes a loop's counter a symbol, so that what the code does with it is known for iterations that were never traced.

    for t in range(length):         On iteration 3, t is the symbol iteration_3, and its value is 3.
        if t % 8192 == 0: ...       Recorded as a test: t - 8192 · floor(t / 8192) == 0
        y = total / (t + 1)         Recorded as a use: t + 1. Torch gets the concrete number.

A number that changes with the length and is no symbol, such as a count that the code keeps itself, is only noticed.
"""

import dis
import operator
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch

from kvport_exporter.capture.symbolic.frames import loops_in, source_line
from kvport_exporter.ir.node import leaves
from kvport_exporter.ir.sizes import Size, canonical, resolve, symbols

ITERATION = sympy.Symbol("iteration", integer=True, nonnegative=True)
_MAX_ENTRIES = 64


class Use(NamedTuple):
    """Something that the code computes from a counter."""

    loop: Hashable
    formula: Size
    """In ITERATION, and perhaps the length."""
    comparison: str
    """How it is compared with zero. Empty for a number that is given to torch."""
    line: str


@dataclass
class Counters:
    """Records what one run did with the counters of its loops, and with concrete numbers."""

    inverted: Use | None = None
    """A test that gets the opposite answer on every iteration, to see whether it matters."""
    counts: dict[Hashable, Size] = field(default_factory=dict)
    """How many iterations each loop takes, as a formula in the length."""
    iterations: dict[Hashable, int] = field(default_factory=dict)
    """How many it took."""
    uses: dict[Use, None] = field(default_factory=dict)
    concrete_numbers: dict[Hashable, set] = field(default_factory=lambda: defaultdict(set))
    """The values that each variable of the model's code has had."""
    _symbols: dict[Size, tuple[Hashable, int]] = field(default_factory=dict)

    def symbol(self, loop: Hashable, count: Size, iteration: int) -> Size:
        """Return the symbol for one iteration of a loop that takes `count` iterations."""
        self.counts[loop], self.iterations[loop] = count, max(iteration + 1, self.iterations.get(loop, 0))
        symbol = sympy.Symbol(f"iteration_{iteration}_of_{list(self.counts).index(loop)}", integer=True)
        self._symbols[symbol] = loop, iteration
        return symbol

    def are_in(self, size: Size) -> bool:
        """Return whether the size has a loop counter in it."""
        return not self._symbols.keys().isdisjoint(symbols(size))

    def resolve(self, size: Size) -> Size:
        """Return the size with each counter replaced by its value."""
        return resolve(size, {part: self._symbols[part][1] for part in symbols(size) if part in self._symbols})

    def record(self, size: Size, comparison: str = "") -> Use | None:
        """Record a test or a use of a counter. One that joins the counters of two loops is not followed."""
        parts = {part: self._symbols[part] for part in symbols(size) if part in self._symbols}
        if len(loops := {loop for loop, _ in parts.values()}) > 1:
            self.note_concrete(size)
            return None
        latest = max(iteration for _, iteration in parts.values())
        formula = canonical(
            size.xreplace({part: ITERATION + iteration - latest for part, (_, iteration) in parts.items()})
        )
        self.uses[use := Use(loops.pop(), formula, comparison, source_line())] = None
        return use

    def answer(self, comparison: str, difference: Size, sizes: dict[Size, int]) -> bool:
        """Record a comparison of a counter with zero, and return its outcome on this iteration."""
        is_inverted = self.record(difference, comparison) == self.inverted is not None
        return bool(getattr(operator, comparison)(resolve(self.resolve(difference), sizes), 0)) != is_inverted

    def escape(self, size: Size, frame: FrameType) -> None:
        """Record that the code needs a counter as a concrete number. Indexing its own tensors is an ordinary use."""
        if _indexes_tensors(frame):
            self.record(size)
        else:
            self.note_concrete(size)

    def note_concrete(self, size: Size) -> None:
        """Record a number whose further uses cannot be followed."""
        self.concrete_numbers[source_line()].add(self.resolve(size))

    def watch(self, owner: Hashable, variables: dict[str, Any]) -> None:
        """Record the concrete numbers among the variables, and those in small lists and dictionaries."""
        sliced = _sliced_names(owner) if isinstance(owner, CodeType) else frozenset()
        for name, value in variables.items():
            if (isinstance(value, deque) and value.maxlen) or (type(value) is list and name in sliced):
                self.concrete_numbers[owner, name, "length"].add(len(value))  # Once it is full, other items are read.
            if type(value) in (list, tuple, dict) and len(value) <= _MAX_ENTRIES:
                numbers = list(filter(_is_number, value.values() if type(value) is dict else value))
            else:
                numbers = [value] if _is_number(value) else []
            if numbers:
                self.concrete_numbers[owner, name].update(numbers)


@cache
def _sliced_names(code: CodeType) -> frozenset[str]:
    """Return the local variables that the code slices in its loops, as in `history[-window:]`."""
    instructions = list(dis.get_instructions(code))
    looped = {line for first, loop in loops_in(code).items() for line in range(first, loop.last_line + 1)}
    names: set[str] = set()
    for place, one in enumerate(instructions):
        is_slice = one.opname in ("BUILD_SLICE", "BINARY_SLICE") or isinstance(one.argval, slice)
        if is_slice and one.positions and (not looped or one.positions.lineno in looped):
            ends = [other for other in instructions[place : place + 2] if _is_within(one.positions, other.positions)]
            inside = [x for x in instructions[:place] if ends and _is_within(x.positions, ends[-1].positions)]
            names.update(leaves(x.argval for x in inside if "FAST" in x.opname or "DEREF" in x.opname))
    return frozenset(names)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or isinstance(value, np.number)


def _indexes_tensors(frame: FrameType) -> bool:
    """Return whether the frame is taking an item, in an expression whose only containers are local lists of tensors."""
    names, is_indexing = _line_at(frame.f_code, frame.f_lasti)

    def is_harmless(value: Any) -> bool:
        if type(value) in (list, tuple):
            return all(map(is_harmless, value)) and not any(map(_is_number, value))
        is_traced = isinstance(value, torch.Tensor) and type(value) not in (torch.Tensor, torch.nn.Parameter)
        return value is None or is_traced or _is_number(value) or isinstance(value, torch.SymInt)

    return is_indexing and names is not None and all(is_harmless(frame.f_locals.get(name)) for name in names)


@cache
def _line_at(code: CodeType, offset: int) -> tuple[Iterable[str] | None, bool]:
    """Return the local variables that the expression at this offset reads, and whether it takes an item.

    The first is None if it also reads other variables.
    """
    instructions = list(dis.get_instructions(code))
    last = [one for one in instructions if one.offset <= offset][-1]
    inside = [one for one in instructions if one is not last and _is_within(one.positions, last.positions)]
    loads = [one for one in inside if "LOAD" in one.opname and "CONST" not in one.opname and "INT" not in one.opname]
    is_local = all("FAST" in one.opname or "DEREF" in one.opname for one in loads)
    names = [name for one in loads for name in (one.argval if isinstance(one.argval, tuple) else [one.argval])]
    return (names if is_local and loads else None), "SUBSCR" in last.opname or last.argrepr == "[]"


def _is_within(inner: dis.Positions | None, outer: dis.Positions | None) -> bool:
    if not (inner and outer) or None in (*inner, *outer):
        return False
    starts, ends = ([(one[line], one[line + 2]) for one in (inner, outer)] for line in (0, 1))
    return starts[0] >= starts[1] and ends[0] <= ends[1]
