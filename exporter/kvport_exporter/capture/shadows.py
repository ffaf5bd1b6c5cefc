"""Keeping a size a formula through `len`, `int`, `float` and `math`, which would otherwise make it a plain number.

Where a size escapes, the module of that code gets versions of those names that let formulas pass, for the next runs.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType, SimpleNamespace
from typing import Any

import sympy
import torch
from sympy.codegen.cfunctions import log2

from kvport_exporter.capture.symbols import SYMBOLIC
from kvport_exporter.capture.tensor import Traced


class Shadows:
    def __init__(self) -> None:
        self._shadows: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}

    def cover(self, frames: Iterable[FrameType]) -> bool:
        """Whether any name was new."""
        before = len(self._shadows)
        for frame in set(frames):
            for name in frame.f_code.co_names:
                value = frame.f_globals.get(name, frame.f_builtins.get(name))
                if id(value) in _VERSIONS:
                    self._shadows.setdefault((id(frame.f_globals), name), (frame.f_globals, _VERSIONS[id(value)]))
        return len(self._shadows) > before

    @contextmanager
    def in_place(self) -> Iterator[None]:
        saved = [(names, name, names.get(name)) for (_, name), (names, _) in self._shadows.items()]
        try:
            for (_, name), (names, version) in self._shadows.items():
                names[name] = version
            yield
        finally:
            for names, name, value in saved:
                names.pop(name) if value is None else names.update({name: value})


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Traced) else value


def _conversion(kind: type, symbolic: type, convert: Callable[[Any], Any]) -> type:
    """It must also serve as a type, as in `isinstance(x, int)`."""

    class Converting(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind | symbolic)

        def __call__(cls, *args: Any, **options: Any) -> Any:
            numbers = list(map(_number, args))
            return convert(*numbers) if numbers and isinstance(numbers[0], SYMBOLIC) else kind(*numbers, **options)

    return Converting(kind.__name__, (kind,), {})


def _function(plain: Callable[..., float], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        x, *others = map(_number, args)
        if not isinstance(x, SYMBOLIC) or any(isinstance(other, SYMBOLIC) for other in others):
            return plain(x, *others)
        return torch.SymFloat(x.node.apply(symbolic, float, *(x.node.wrap_float(other) for other in others)))

    return function


_MATH = {
    name: _function(getattr(math, name), symbolic)
    for name, symbolic in {
        "sqrt": sympy.sqrt,
        "log": sympy.log,
        "log2": log2,
        "log10": lambda x: sympy.log(x) / math.log(10),
        "exp": sympy.exp,
        "pow": sympy.Pow,
    }.items()
}
_VERSIONS: dict[int, Any] = {
    id(len): lambda value: value.shape[0] if isinstance(value, Traced) and value.ndim else len(value),
    id(int): _conversion(int, torch.SymInt, torch.sym_int),
    id(float): _conversion(float, torch.SymFloat, torch.sym_float),
    id(math): SimpleNamespace(**{**vars(math), **_MATH}),
    **{id(getattr(math, name)): version for name, version in _MATH.items()},
}
