"""Gives a model its sizes as torch's `SymInt` and `SymFloat`, wrapped around SymPy expressions of our own.

Arithmetic on one gives another. A comparison, or a conversion to a plain number, is answered by a listener.
"""

import operator
from collections.abc import Callable
from functools import lru_cache, partialmethod
from typing import Any, Protocol

import sympy
import torch

from kvport_exporter.ir.sizes import Size, canonical, is_symbolic, quotient

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Listener(Protocol):
    """Answers what cannot stay symbolic. `Guards` is the one in use."""

    def test(self, comparison: str, difference: Size) -> bool:
        """Return the outcome of comparing the difference with zero."""

    def escape(self, size: Size) -> Any:
        """Return the size as a concrete number."""


def wrap(size: Size, listener: Listener, kind: type = int) -> Any:
    """Return a size as the model sees it: a `SymInt` or `SymFloat`, or a Python number if it has no symbols."""
    if not is_symbolic(size):
        return size
    return (_PrintableInt if kind is int else _PrintableFloat)(Formula(size, kind, listener))


def unwrap(value: Any) -> Any:
    """Return the expression inside a symbolic number. Any other value is returned as it is."""
    return value.node.expr if isinstance(value, SYMBOLIC) else value


class _Printable:
    def __format__(self, _: str) -> str:
        return str(self)


class _PrintableInt(_Printable, torch.SymInt):
    pass


class _PrintableFloat(_Printable, torch.SymFloat):
    pass


class Formula:
    """A SymPy expression in the place of torch's `SymNode`. Torch fixes the names and meanings of its methods."""

    def __init__(self, expr: Size, kind: type, listener: Listener) -> None:
        self.expr = expr
        self.kind = kind
        self.listener = listener

    def apply(self, function: Callable[..., Size], kind: type | None, *others: "Formula") -> "Formula":
        """Return `function` of this formula and the others. With no `kind`, the result is a number like this one."""
        result = _applied(function, self.expr, *(other.expr for other in others))
        return Formula(result, kind or (int if self.kind is bool else self.kind), self.listener)

    def _compare(self, comparison: str, other: "Formula") -> "Formula":
        if is_symbolic(difference := _applied(operator.sub, self.expr, other.expr)):
            return self._wrap(bool, self.listener.test(comparison, difference))
        return self._wrap(bool, getattr(operator, comparison)(difference, 0))

    def _wrap(self, kind: type, value: Any) -> "Formula":
        return Formula(value, kind, self.listener)

    def _value(self, *_: Any) -> Any:
        return self.kind(self.listener.escape(self.expr) if is_symbolic(self.expr) else self.expr)

    def _is(self, kind: type) -> bool:
        return self.kind is kind

    def _fact(self, truth: bool, *_: Any) -> "Formula":
        return self._wrap(bool, truth)

    def bool_(self, *_: Any) -> bool:
        return bool(self.expr if self.kind is bool else self._compare("ne", self._wrap(int, 0)).expr)

    def is_constant(self) -> bool:
        return self.kind in (bool, int) and not is_symbolic(self.expr)

    def maybe_as_int(self) -> int | None:
        return self.expr if self.kind is int and not is_symbolic(self.expr) else None

    def clone(self) -> "Formula":
        return self

    def has_hint(self) -> bool:
        return True

    def is_nested_int(self) -> bool:
        return False

    def sym_ite(self, chosen: "Formula", other: "Formula") -> "Formula":
        return chosen if self.expr else other

    def round(self, digits: int | None = None) -> "Formula":
        return self._wrap(int if digits is None else float, round(self._value(), digits))

    def _graph_repr(self) -> str:
        return f"{self.expr}"

    int_ = guard_int = guard_float = _value
    guard_bool = expect_true = guard_size_oblivious = guard_or_false = guard_or_true = statically_known_true = bool_


@lru_cache(maxsize=1 << 14, typed=True)
def _applied(function: Callable[..., Size], *sizes: Size) -> Size:
    if any(map(is_symbolic, sizes)):  # SymPy takes no bool for a number, and torch may pass one on as it is.
        sizes = tuple(int(size) if isinstance(size, bool) else size for size in sizes)
    return canonical(function(*sizes))


def _divide(a: Size, b: Size) -> Size:
    return sympy.sympify(a) / b


def _power(a: Size, b: Size) -> Size:
    return sympy.sympify(a) ** b


_ARITHMETIC: dict[str, tuple[Callable[..., Size], type | None]] = {
    "add": (operator.add, None),
    "sub": (operator.sub, None),
    "mul": (operator.mul, None),
    "neg": (operator.neg, None),
    "pos": (operator.pos, None),
    "abs": (abs, None),
    "mod": (lambda a, b: a - b * quotient(a, b), None),
    "floordiv int_floordiv": (quotient, None),
    "truediv int_truediv float_truediv": (_divide, float),
    "pow float_pow": (_power, float),
    "pow_by_natural": (_power, int),
    "lshift": (lambda a, b: a * _power(2, b), int),
    "rshift": (lambda a, b: quotient(a, _power(2, b)), int),
    "sym_min": (sympy.Min, None),
    "sym_max": (sympy.Max, None),
    "sym_float": (operator.pos, float),
    "sym_sqrt": (sympy.sqrt, float),
    "floor": (sympy.floor, int),
    "ceil": (sympy.ceiling, int),
    "trunc": (lambda a: sympy.floor(sympy.Max(a, 0)) + sympy.ceiling(sympy.Min(a, 0)), int),
    "sym_and and_": (operator.and_, bool),
    "sym_or or_": (operator.or_, bool),
    "sym_not": (operator.not_, bool),
}
_METHODS: dict[str, Any] = {
    "str": Formula._graph_repr,
    **{name: partialmethod(Formula.apply, *how) for names, how in _ARITHMETIC.items() for name in names.split()},
    **{name: partialmethod(Formula._compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"wrap_{kind.__name__}": partialmethod(Formula._wrap, kind) for kind in (int, float, bool)},
    **{f"is_{kind.__name__}": partialmethod(Formula._is, kind) for kind in (int, float, bool)},
    **dict.fromkeys(("is_contiguous", "is_non_overlapping_and_dense"), partialmethod(Formula._fact, True)),
    **{
        f"is_channels_last_{what}_{axes}": partialmethod(Formula._fact, False)
        for what in ("contiguous", "strides")
        for axes in ("2d", "3d")
    },
}
for _name, _method in _METHODS.items():
    setattr(Formula, _name, _method)
