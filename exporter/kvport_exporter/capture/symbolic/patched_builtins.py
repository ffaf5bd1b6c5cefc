"""Keeps a size symbolic through `len`, `int`, `float`, `range` and `math`, which would make it a concrete number.

When a size escapes, the Python module of that code gets replacements for those names in its globals, and the model is
run again. The replacements are in place only during a run.

Nothing shows that code has asked for a symbol's type, so `isinstance` and `type` are replaced from the first run on.
"""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from types import FrameType, GenericAlias, SimpleNamespace
from typing import Any

import sympy
import torch
from sympy.codegen.cfunctions import log2

from kvport_exporter.capture.symbolic.frames import is_iterated_at_once
from kvport_exporter.capture.symbolic.guards import GUARDS
from kvport_exporter.capture.symbolic.namespaces import namespaces_of
from kvport_exporter.capture.symbolic.sym_numbers import SYMBOLIC, unwrap, wrap
from kvport_exporter.capture.symbolic.tensor import TracedTensor
from kvport_exporter.ir.node import leaves
from kvport_exporter.ir.sizes import canonical, is_symbolic, quotient, resolve, unbacked_symbols


class PatchedBuiltins:
    """The replacements that the modules of one model's code have needed so far."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._patches: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {
            (id(names), name): (names, TYPE_TESTS[id(builtin)])
            for names in namespaces_of(module)
            for name, builtin in {"isinstance": isinstance, "type": type}.items()
            if name not in names
        }

    def patch(self, frames: Iterable[FrameType], versions: dict[int, Any] | None = None) -> bool:
        """Choose replacements for the names that these frames use, and return whether any is new."""
        versions = versions or _VERSIONS
        before = len(self._patches)
        for frame in set(frames):
            for name in frame.f_code.co_names:
                value = frame.f_globals.get(name, frame.f_builtins.get(name))
                if id(value) in versions:
                    self._patches.setdefault((id(frame.f_globals), name), (frame.f_globals, versions[id(value)]))
        return len(self._patches) > before

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the replacements into their modules' globals for the length of the block."""
        saved = [(names, name, names.get(name)) for (_, name), (names, _) in self._patches.items()]
        try:
            for (_, name), (names, version) in self._patches.items():
                names[name] = version
            yield
        finally:
            for names, name, value in saved:
                names.pop(name) if value is None else names.update({name: value})


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, TracedTensor) else value


def _conversion(kind: type, symbolic: type, convert: Callable[[Any], Any]) -> type:
    """Make a replacement for `int` or `float`. It must also serve as a type, as in `isinstance(x, int)`."""

    class Converting(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind | symbolic)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is kind

        def __hash__(cls) -> int:
            return hash(kind)

        def __call__(cls, *args: Any, **options: Any) -> Any:
            numbers = list(map(_number, args))
            return convert(*numbers) if numbers and isinstance(numbers[0], SYMBOLIC) else kind(*numbers, **options)

    return Converting(kind.__name__, (kind,), {})


def _function(of_numbers: Callable[..., float], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        x, *others = map(_number, args)
        if not isinstance(x, SYMBOLIC) or any(isinstance(other, SYMBOLIC) for other in others):
            return of_numbers(x, *others)
        return torch.SymFloat(x.node.apply(symbolic, float, *(x.node.wrap_float(other) for other in others)))

    return function


def _len(value: Any) -> Any:
    if isinstance(value, TracedTensor) and value.ndim:
        return value.shape[0]
    if (guards := GUARDS.get(None)) and guards.counters and guards.escapes:
        guards.counters.note_concrete(len(value))
    return len(value)


def _stand_in(kind: type, make: Callable[..., Any]) -> type:
    """Make a class that has the instances of `kind`, and whose call is `make`, with the calling frame first."""

    class Making(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, kind)

        def __getitem__(cls, parameters: Any) -> GenericAlias:
            return GenericAlias(kind, parameters)

        def __call__(cls, *args: Any, **options: Any) -> Any:
            return make(sys._getframe(1), *args, **options)

    return Making(kind.__name__, (type,) if kind is type else (), {})


def _like_the_real(value: Any) -> Any:
    """Return a Python number of the kind that a symbol stands for. Any other value is returned as it is."""
    return value.node.kind() if isinstance(value, SYMBOLIC) else value


def _isinstance(value: Any, kinds: Any) -> bool:
    return isinstance(_like_the_real(value), kinds)


def _type(frame: FrameType, value: Any, *rest: Any, **options: Any) -> Any:
    """Replace `type`. Where `int` is replaced as well, that replacement is the answer, so `type(n) is int` holds."""
    kind = type(_like_the_real(value), *rest, **options)
    if id(kind) in _NUMBER_TYPES and frame.f_globals.get(kind.__name__) is _NUMBER_TYPES[id(kind)]:
        return _NUMBER_TYPES[id(kind)]
    return torch.Tensor if kind is TracedTensor else kind


def _range(frame: FrameType, *args: Any) -> Iterable[Any]:
    """Replace `range` in a `for`, so that only the trip count escapes. The counter is a symbol if the run asks for
    that.
    """
    start, stop, step = map(unwrap, (0, args[0], 1) if len(args) == 1 else (*args, 1)[:3])
    guards, bounds = GUARDS.get(None), (start, stop, step)
    if not (guards and any(map(is_symbolic, bounds)) and isinstance(step, int) and is_iterated_at_once(frame)):
        return range(*args)
    if not all(isinstance(bound, int) or is_symbolic(bound) for bound in bounds) or any(map(unbacked_symbols, bounds)):
        return range(*args)
    count = guards.without_counters(canonical(-quotient(start - stop, step)))
    iterations = range(guards.count_iterations(count) if is_symbolic(count) else count)
    if not guards.counters:
        first = resolve(start, guards.sizes)
        return range(first, first + len(iterations) * step, step) if first == start else range(*args)
    if guards.counters.are_in(start):  # An inner loop, over the positions of one chunk.
        return (wrap(start + step * iteration, guards) for iteration in iterations)
    loop, counters = (frame.f_code, frame.f_lasti), guards.counters
    return (wrap(start + step * counters.symbol(loop, count, iteration), guards) for iteration in iterations)


def _enumerate(frame: FrameType, iterable: Iterable[Any], start: int = 0) -> Iterator[tuple[Any, Any]]:
    """Replace `enumerate`. The counter is a symbol if the items are slices of an activation.

    There are taken to be as many of them as the size that last escaped.
    """
    guards = GUARDS.get(None)
    items = iter(iterable)  # For a tensor, its length escapes here.
    if not (guards and (counters := guards.counters) and guards.last_escaped is not None):
        return enumerate(items, start)
    loop, count = (frame.f_code, frame.f_lasti), guards.last_escaped

    def counter(iteration: int, item: Any) -> Any:
        is_piece = any(isinstance(part, TracedTensor) and part.node.data_dependent for part in leaves([item]))
        return wrap(start + counters.symbol(loop, count, iteration), guards) if is_piece else start + iteration

    return ((counter(iteration, item), item) for iteration, item in enumerate(items))


def _extreme(plain_version: Callable[..., Any], symbolic: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **options: Any) -> Any:
        are_numbers = len(args) > 1 and not options and all(isinstance(x, (int, float, *SYMBOLIC)) for x in args)
        return (
            reduce(symbolic, args)
            if are_numbers and any(isinstance(x, SYMBOLIC) for x in args)
            else plain_version(*args, **options)
        )

    return extreme


EXTREMES = {id(max): _extreme(max, torch.sym_max), id(min): _extreme(min, torch.sym_min)}
"""With these, `max(length // 2, 4)` is one formula and no test on the length."""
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
_NUMBER_TYPES = {
    id(int): _conversion(int, torch.SymInt, torch.sym_int),
    id(float): _conversion(float, torch.SymFloat, torch.sym_float),
}
TYPE_TESTS = {id(isinstance): _isinstance, id(type): _stand_in(type, _type)}
"""With these, a test such as `isinstance(count, int)` comes out for a symbol as it would for the real number."""
_VERSIONS: dict[int, Any] = {
    id(len): _len,
    id(range): _stand_in(range, _range),
    id(enumerate): _stand_in(enumerate, _enumerate),
    **_NUMBER_TYPES,
    **TYPE_TESTS,
    id(math): SimpleNamespace(**{**vars(math), **_MATH}),
    **{id(getattr(math, name)): version for name, version in _MATH.items()},
}
