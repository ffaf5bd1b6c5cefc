"""Sizes that are known only when the graph runs."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import sympy

Size: TypeAlias = Any
"""An int, or a sympy expression of the symbols below."""
Shape: TypeAlias = tuple[Size, ...]


def symbol(name: str) -> Size:
    return sympy.Symbol(name, integer=True, positive=True)


BATCH = symbol("batch_size")
LENGTH = symbol("sequence_length")
"""The positions that a pass computes: all of them, or with a cache the new ones."""
TOTAL = symbol("total_sequence_length")
KEPT = symbol("kept_length")
"""The last positions, whose logits are wanted."""


def is_symbolic(size: Any) -> bool:
    return isinstance(size, sympy.Expr)


def has(size: Size, part: Size) -> bool:
    return is_symbolic(size) and part in symbols(size)


def axes_with(shape: Shape, part: Size) -> list[int]:
    return [axis for axis, size in enumerate(shape) if has(size, part)]


def plain(size: Size) -> Size:
    """A Python number where no symbol is left."""
    if not is_symbolic(size) or symbols(size):
        return size
    return int(size) if size.is_Integer else float(size)


def resolve(size: Size, values: Mapping[Size, Size]) -> Size:
    if not is_symbolic(size):
        return size
    return _substitute(size, tuple((part, values[part]) for part in symbols(size) if part in values))


def resolve_shape(shape: Shape, values: Mapping[Size, Size]) -> Shape:
    return tuple(resolve(size, values) for size in shape)


def product(shape: Shape) -> Size:
    total: Size = 1
    for size in shape:
        total = total * size
    return plain(total)


def quotient(size: Size, part: Size) -> Size:
    return plain(sympy.sympify(size) / part)


@lru_cache(maxsize=4096)
def symbols(size: Size) -> frozenset[Size]:
    return frozenset(size.free_symbols if is_symbolic(size) else ())


@lru_cache(maxsize=4096)
def _substitute(size: Size, values: tuple[tuple[Size, Size], ...]) -> Size:
    return plain(size.subs(values, simultaneous=True))
