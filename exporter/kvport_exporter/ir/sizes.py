"""Works with symbolic sizes: SymPy expressions in the batch size, the length and data-dependent numbers."""

import operator
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import numpy as np
import sympy
from sympy.codegen.cfunctions import log2

Size: TypeAlias = Any
"""An int, or a sympy expression of the symbols below."""
Shape: TypeAlias = tuple[Size, ...]


def symbol(name: str) -> Size:
    """Return a symbol for a positive integer."""
    return sympy.Symbol(name, integer=True, positive=True)


BATCH = symbol("batch_size")
LENGTH = symbol("sequence_length")
"""The positions that a forward pass computes: all of them, or with a cache the new ones."""
SPAN = symbol("span")
"""The same number as LENGTH, in nodes that already handle their own past. Later passes leave those alone."""
TOTAL = symbol("total_sequence_length")
KEPT = symbol("kept_length")
"""The last positions, whose logits are wanted."""


class _Unbacked(sympy.Symbol):
    """The symbol of a data-dependent number."""


def unbacked_symbol(number: int, real: bool = False) -> Size:
    """Return the symbol of a data-dependent number, such as how many tokens chose an expert.

    Torch calls such a symbol unbacked, as tracing has no value for it.
    """
    return _Unbacked(f"count_{number}", **{"real" if real else "integer": True})


def is_symbolic(size: Any) -> bool:
    """Return whether the value is a SymPy expression."""
    return isinstance(size, sympy.Expr)


def symbols(size: Size) -> frozenset[Size]:
    """Return the symbols in a size."""
    return _symbols(size) if is_symbolic(size) else frozenset()


def unbacked_symbols(size: Size) -> list[Size]:
    """Return the data-dependent symbols in a size."""
    return [part for part in symbols(size) if isinstance(part, _Unbacked)]


def has(size: Size, part: Size) -> bool:
    """Return whether the symbol `part` occurs in a size."""
    return part in symbols(size)


def axes_with(shape: Shape, part: Size) -> list[int]:
    """Return the axes in whose sizes the symbol `part` occurs."""
    return [axis for axis, size in enumerate(shape) if has(size, part)]


def canonical(size: Size) -> Size:
    """Return a size in its one expanded spelling, and as a Python number if no symbol is left."""
    return _plain(size) if is_symbolic(size) else size


def resolve(size: Size, values: Mapping[Size, Size]) -> Size:
    """Return a size with these values for its symbols. Other symbols stay."""
    if not is_symbolic(size):
        return size
    return _substitute(size, tuple((part, values[part]) for part in symbols(size) if part in values))


def resolve_shape(shape: Shape, values: Mapping[Size, Size]) -> Shape:
    """Return a shape with these values for its symbols."""
    return tuple(resolve(size, values) for size in shape)


@lru_cache(maxsize=1 << 14)
def product(shape: Shape) -> Size:
    """Return the number of elements of a shape."""
    return canonical(reduce(operator.mul, shape, 1))


@lru_cache(maxsize=1 << 14)
def quotient(size: Size, part: Size) -> Size:
    """Return `size // part`."""
    if not is_symbolic(size) and not is_symbolic(part):
        return size // part
    return canonical(sympy.floor(sympy.cancel(sympy.sympify(size) / part)))


@lru_cache(maxsize=1 << 12)
def is_multiple(size: Size, part: Size) -> bool:
    """Return whether `size` is `part` times a whole number, with or without the batch size."""
    if not has(size, part):
        return False
    factor = canonical(size / part)
    return isinstance(canonical(factor / BATCH) if has(factor, BATCH) else factor, int)


def values_of(size: Size, values: Mapping[Size, Any]) -> Any:
    """Evaluate a size in NumPy, with an array of values for each symbol, such as every length of a context."""
    if not is_symbolic(size) or size.is_number:
        return float(size)
    if size.is_Symbol:
        return values[size]
    if size.func in (sympy.floor, sympy.ceiling):  # As one division, since 3 · (1 / 3) need not be 1.
        above, below = (values_of(part, values) for part in size.args[0].as_numer_denom())
        return (np.floor if size.func is sympy.floor else np.ceil)(above / below)
    parts = [values_of(part, values) for part in size.args]
    return _IN_NUMPY[size.func](*parts) if len(parts) == 1 else reduce(_IN_NUMPY[size.func], parts)


_IN_NUMPY: dict[Any, Callable[..., Any]] = {
    sympy.Add: np.add,
    sympy.Mul: np.multiply,
    sympy.Pow: np.float_power,
    sympy.Min: np.minimum,
    sympy.Max: np.maximum,
    sympy.Abs: np.abs,
    sympy.log: np.log,
    sympy.exp: np.exp,
    log2: np.log2,
}


@lru_cache(maxsize=1 << 14)
def _symbols(size: Size) -> frozenset[Size]:
    return frozenset(size.free_symbols)


@lru_cache(maxsize=1 << 14, typed=True)
def _plain(size: Size) -> Size:
    size = sympy.expand(size, power_base=False, power_exp=False, log=False)
    if size.free_symbols:
        return size
    return int(size) if size.is_Integer else float(size)


@lru_cache(maxsize=1 << 14)
def _substitute(size: Size, values: tuple[tuple[Size, Size], ...]) -> Size:
    return canonical(size.xreplace({part: sympy.sympify(value) for part, value in values}))


def resized(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """Return the shape with one axis replaced by any number of others, or removed."""
    return (*shape[:axis], *map(canonical, sizes), *shape[axis + 1 :])


def squeezed(shape: Shape) -> Shape:
    """Return the shape without its axes of size 1."""
    return tuple(size for size in shape if size != 1)


def broadcast(*shapes: Shape) -> Shape:
    """Return the shape that these broadcast to.

    A symbolic size never counts as 1. Of two spellings of one size, the one that is not data-dependent wins.
    """
    if all(shape == shapes[0] or not shape for shape in shapes):
        return shapes[0]
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(min(sizes, key=lambda size: (size == 1, len(unbacked_symbols(size)))) for sizes in columns)
