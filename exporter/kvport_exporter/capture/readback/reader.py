"""Answers a model that reads a tensor's values into Python, by `item()`, `tolist()`, `nonzero()` or `if`."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor

from kvport_exporter.capture.readback.conditions import constant_outcome, degenerate_outcome
from kvport_exporter.capture.readback.counts import add_up_to_at_most
from kvport_exporter.capture.readback.finiteness import SignAnalysis
from kvport_exporter.capture.readback.length_survey import number_by_length
from kvport_exporter.capture.symbolic.frames import Site, current_site, source_line
from kvport_exporter.capture.symbolic.guards import Guards, refusal
from kvport_exporter.capture.symbolic.sym_numbers import wrap
from kvport_exporter.capture.symbolic.tensor import TracedTensor
from kvport_exporter.capture.symbolic.torch_internals import outside_tracing
from kvport_exporter.capture.symbolic.value_numbering import ValueNumbering
from kvport_exporter.ir import build
from kvport_exporter.ir.analysis.length import follows_length
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.node import Node, leaves
from kvport_exporter.ir.ops import (
    Binary,
    Cast,
    ControlDependency,
    Cumsum,
    Dimension,
    DynamicSlice,
    NonZero,
    Scalar,
    Unary,
)
from kvport_exporter.ir.sizes import (
    LENGTH,
    Shape,
    Size,
    canonical,
    is_symbolic,
    product,
    unbacked_symbol,
    unbacked_symbols,
)

_MAX_NUMBERS = 4096
_FUNCTIONS = {sympy.floor: "floor", sympy.ceiling: "ceil", sympy.Abs: "abs", sympy.log: "log", sympy.exp: "exp"}
_OPERATORS = {sympy.Add: "add", sympy.Mul: "mul", sympy.Pow: "pow", sympy.Min: "minimum", sympy.Max: "maximum"}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


BranchId = tuple[Site, int]
"""Names a branch across runs: the site of its test, and how often that site has tested before."""
ForcedAnswers = dict[BranchId, bool]


@dataclass(frozen=True)
class Branch:
    """One data-dependent test that a run made, and the side that it took."""

    branch_id: BranchId
    condition: Node
    answer: bool
    line: str

    @property
    def site(self) -> Site:
        """The instruction that made the test."""
        return self.branch_id[0]


@dataclass(frozen=True)
class Answers:
    """The sides that a run is to take: for single branches, and otherwise for all those of a site."""

    numbering: ValueNumbering
    by_branch: ForcedAnswers
    by_site: Mapping[Site, bool]


class Reader:
    """Answers the reads of one run.

    A data-dependent number is read as an unbacked symbol, which becomes its node again wherever it is used. A
    data-dependent bool is a branch. Tables are computed.
    """

    def __init__(self, guards: Guards, answers: Answers) -> None:
        self.branches: dict[BranchId, Branch] = {}
        self.never_taken: set[str] = set()
        """The lines of the tests whose answer follows from their operators."""
        self._signs = SignAnalysis()
        self._answered: dict[int, bool] = {}
        self._asked: Counter[Site] = Counter()
        self._guards = guards
        self._answers = answers
        self._numbers: dict[Size, Node] = {}
        self._sized_by: dict[Size, Node] = {}
        self._slice_sizes: dict[tuple[Size, Size, Size], Size] = {}
        self._order: dict[Size, int] = {}
        guards.ask = self._compare

    def item(self, x: TracedTensor) -> Any:
        """Return the value of a one-element tensor: a concrete number, a symbolic one, or the side of a branch."""
        if product(x.node.shape) != 1 and any(size != 1 for size in x.shape):
            raise RuntimeError("A tensor of more than one element has no single value.")
        node = build.reshape(x.node, ())
        if not node.data_dependent:
            return self._from_table(node)
        if node.dtype == torch.bool:
            return self.ask(node)
        symbol = self._new_symbol(node.dtype.is_floating_point)
        self._numbers[symbol] = node
        return wrap(symbol, self._guards, float if node.dtype.is_floating_point else int)

    def values(self, x: TracedTensor, convert: Callable[[Any], Any], from_array: Callable[[np.ndarray], Any]) -> Any:
        """Return all the values of a tensor. `convert` takes a real tensor, and `from_array` an array of symbols."""
        node = x.node
        if not node.data_dependent:
            if follows_length(node):
                self._guards.escape(LENGTH)
                self._guards.concrete_at[source_line()] = None
            with outside_tracing():
                return convert(x.compute())
        if is_symbolic(count := product(node.shape)) or count > _MAX_NUMBERS:
            return _Unread(source_line())
        while isinstance(node, Cast) and {node.dtype, node.x.dtype} <= {torch.int32, torch.int64}:
            node = node.x
        if isinstance(node, Cumsum) and node.rank == 1:  # As sums of the counts, so that differences are counts again.
            return from_array(self.values(TracedTensor(node.x), convert, np.cumsum))
        numbers, flat = np.empty(count, object), build.reshape(node, (count,))
        numbers[:] = [self.item(TracedTensor(build.narrow(flat, 0, index, index + 1))) for index in range(count)]
        return from_array(numbers.reshape(node.shape))

    def nonzero(self, mask: TracedTensor) -> Tensor:
        """Record `mask.nonzero()`. For a short list of experts, each entry is a branch and the result is concrete."""
        if not mask.node.data_dependent:
            count = self.item(mask.bool().sum())  # type: ignore[arg-type]
            return TracedTensor(NonZero(mask.node, getattr(getattr(count, "node", None), "expr", count)))
        if self._lists_experts(mask.node):
            return torch.tensor(self.values(mask.bool(), Tensor.tolist, np.ndarray.tolist)).nonzero()  # type: ignore[arg-type]
        return self.indices_in(mask)

    def indices_in(self, mask: TracedTensor) -> Tensor:
        """Return the indices that a mask marks, with a new symbol for their count."""
        node = NonZero(mask.node, self._new_symbol())
        self._sized_by[node.count], self._numbers[node.count] = node, Dimension(node, 0)
        return TracedTensor(node)

    def _lists_experts(self, mask: Node) -> bool:
        """Return whether the mask has no axis for tokens, and says for each of a few things if any token chose it."""
        length = self._guards.sizes[LENGTH]
        if any(is_symbolic(size) or (length > 1 and size % length == 0 and self._is_concrete) for size in mask.shape):
            return False
        return product(mask.shape) <= _MAX_NUMBERS and degenerate_outcome(build.cast(mask, torch.bool)) is False

    @property
    def _is_concrete(self) -> bool:
        return self._guards.exact.sum() == 1

    def between(self, x: Node, axis: int, start: Size, stop: Size) -> Node:
        """Record a slice whose bounds or size are data-dependent."""
        size, extent = canonical(stop - start), x.shape[axis]
        if (start, stop, extent) not in self._slice_sizes:
            # A slice is clipped to its tensor, so the difference of its bounds is its size only if they surely fit.
            terms = sympy.Add.make_args(stop)
            are_read = size in terms and all(term in self._numbers for term in terms)
            fits = are_read and add_up_to_at_most([self._numbers[term] for term in terms], extent)
            self._slice_sizes[start, stop, extent] = size if fits else self._new_symbol()
        node = DynamicSlice(x, axis, self.as_node(start), self.as_node(stop), self._slice_sizes[start, stop, extent])
        self._sized_by.setdefault(node.count, node)
        self._numbers.setdefault(node.count, Dimension(node, axis))
        return node

    def sized(self, x: Node, shape: Shape) -> Node:
        """Return `x`, made to wait for the nodes that find the data-dependent sizes in `shape`."""
        own = {count for size in x.shape for count in unbacked_symbols(size)}
        for count in sorted({count for size in shape for count in unbacked_symbols(size)} - own, key=str):
            if count not in self._sized_by:
                raise refusal(f"{source_line()} sizes a tensor by a number that depends on the tokens")
            x = ControlDependency(x, self._sized_by[count])
        return x

    def as_node(self, number: Size, dtype: torch.dtype = torch.int64) -> Node:
        """Return a scalar node that computes a number, which may be symbolic."""
        if not unbacked_symbols(number):
            return Scalar(number, dtype)
        is_whole = number.is_integer and number.is_polynomial()
        return build.cast(self._computed(number, torch.int64 if is_whole else torch.float64), dtype)

    def _computed(self, number: Size, dtype: torch.dtype) -> Node:
        if not unbacked_symbols(number):
            return Scalar(canonical(number), dtype)
        if number.is_Symbol:
            return build.cast(self._numbers[number], dtype)
        if number.func in (sympy.floor, sympy.ceiling):
            fraction = Binary("div", *(self._computed(part, dtype) for part in number.args[0].as_numer_denom()))
            return Unary(_FUNCTIONS[number.func], fraction)
        args = number.args
        if number.is_Add:  # In the order of reading, so that two runs spell one sum alike.
            args = sorted(args, key=lambda term: [self._order[count] for count in unbacked_symbols(term)])
        parts = [self._computed(part, dtype) for part in args]
        if number.func in _FUNCTIONS:
            return Unary(_FUNCTIONS[number.func], parts[0])
        if number.func not in _OPERATORS:
            raise refusal(f"{source_line()} applies {number.func} to a number that depends on the tokens")
        return reduce(lambda a, b: Binary(_OPERATORS[number.func], a, b), parts)

    def _compare(self, comparison: str, difference: Size) -> bool:
        """Take a branch on a comparison of a data-dependent number with zero."""
        limit, varying = difference.as_independent(*unbacked_symbols(difference), as_Add=True)
        if varying.could_extract_minus_sign():
            comparison, limit, varying = _MIRRORED[comparison], -limit, -varying
        dtype = torch.int64 if difference.is_integer else torch.float64
        test = Binary(comparison.replace("ne", "eq"), self.as_node(varying, dtype), Scalar(canonical(-limit), dtype))
        return self.ask(test) != (comparison == "ne")

    def ask(self, condition: Node) -> bool:
        """Pick the side of a branch to trace. By default the general one, such as `mask.any()` being true."""
        with outside_tracing():
            if (only := constant_outcome(condition, self._signs)) is not None:
                self.never_taken.add(source_line())
                return only
        site, key = current_site(), self._answers.numbering(condition)
        branch_id = site, self._asked[site]
        self._asked[site] += 1
        if key not in self._answered:
            usual = self._answers.by_site.get(site, degenerate_outcome(condition) is False)
            self._answered[key] = answer = self._answers.by_branch.get(branch_id, usual)
            self.branches[branch_id] = Branch(branch_id, condition, answer, source_line())
        return self._answered[key]

    def _from_table(self, node: Node) -> Any:
        """Read a scalar that does not depend on the ids, as a formula if one fits all lengths.

        Otherwise the value is concrete, and the run holds only at the lengths where it is the same.
        """
        guards, surveys = self._guards, self._answers.numbering.surveys
        with outside_tracing():
            value = evaluate(node, guards.sizes).item()
            if not any(is_symbolic(leaf) for one in walk(node) for leaf in leaves(one.field_values)):
                return value
            if (key := (self._answers.numbering(node), len(guards.holds))) not in surveys:
                surveys[key] = number_by_length(node, len(guards.holds) - 1)
        formula, classes, is_exhaustive = surveys[key]
        if not is_exhaustive:
            guards.concrete_at[source_line()] = None
        if formula is not None:
            return wrap(formula, guards, type(value))
        if node.dtype == torch.bool or classes.max() < 4:
            guards.require(classes == classes[guards.sizes[LENGTH]])
        else:
            guards.escape(LENGTH)
            guards.concrete_at[source_line()] = None
        return value

    def _new_symbol(self, real: bool = False) -> Size:
        symbol = unbacked_symbol(len(self._order) + 1, real)
        self._order[symbol] = len(self._order)
        return symbol


READER: ContextVar[Reader] = ContextVar("reader")


class _Unread:
    """Stands for values that may be stored or printed, as attention maps are. Any use of them is refused."""

    def __init__(self, line: str) -> None:
        self._line = line

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise refusal(f"{self._line} reads values that depend on the tokens into Python, and works with them there")

    __getattr__ = __getitem__ = __iter__ = __len__ = __bool__ = __array__ = __contains__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
