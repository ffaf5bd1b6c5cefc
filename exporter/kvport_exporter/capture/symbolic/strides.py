"""Whether `reshape` or `contiguous` gives a view or a copy, which depends on strides that traced tensors do not have.

Torch itself is asked: the calls that led to the tensor are made again, on zeros of one sequence.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from kvport_exporter.capture.symbolic.guards import GUARDS, Lengths
from kvport_exporter.capture.symbolic.sym_numbers import SYMBOLIC, unwrap
from kvport_exporter.capture.symbolic.tensor import History, Traced
from kvport_exporter.capture.symbolic.torch_internals import DisableTorchFunction, outside_tracing
from kvport_exporter.ir.graph import postorder
from kvport_exporter.ir.node import leaves, map_leaves
from kvport_exporter.ir.sizes import LENGTH, Size, has, resolve, resolve_shape, unbacked_symbols

ALWAYS_CONTIGUOUS = frozenset("linear embedding mm bmm addmm layer_norm zeros ones full empty arange".split())
"""Operators whose result is contiguous whatever they are given, so that the calls before them need not be made."""
_MAX_ELEMENTS = 1 << 24


def note_call(results: Any, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
    """Enter the call in the history of each new tensor that it gave."""
    call = map_leaves((args, tuple(kwargs.items())), lambda x: x.history if isinstance(x, Traced) else x)
    given = _histories_in(call)
    for number, result in enumerate(leaves([results])):
        if isinstance(result, Traced) and (history := result.history) not in given:
            history.function, (history.args, history.keywords), history.result = function, call, number


def ask_torch(question: Callable[[Tensor], bool], x: History) -> tuple[bool | None, Lengths]:
    """Answer a question about a tensor's strides. Gives None if the answer cannot be found, or depends on the ids.

    An axis of one entry, or a slice that takes a whole axis, makes more tensors contiguous. So this also gives the
    lengths for which the answer holds.
    """
    guards, steps = GUARDS.get(), postorder([x], lambda one: _histories_in((one.args, one.keywords)))
    counts = {count for step in steps for size in step.shape for count in unbacked_symbols(size)}
    try:
        with DisableTorchFunction(), outside_tracing():
            samples = [guards.sizes | dict.fromkeys(counts, count) for count in ((1, 3) if counts else (1,))]
            answers = {question(_replayed(steps, sizes)) for sizes in samples}
    except (RuntimeError, IndexError, TypeError):
        answers = set()
    answer, lengths = answers.pop() if len(answers) == 1 else None, guards.same_answer("eq", 0)
    for step in steps:
        if step.memory.root is x.memory.root:
            for size, other in _sizes_that_may_meet(step):
                if has(size - other, LENGTH) and not unbacked_symbols(size - other):
                    same = guards.same_answer("eq", size - other)
                    if (resolve(size - other, guards.sizes) == 0) == answer:
                        lengths = lengths & same
    return answer, lengths


def _sizes_that_may_meet(step: History) -> Iterator[tuple[Size, Size]]:
    """Each size with 1, and the size of a slice with that of the axis that it was cut from."""
    yield from ((size, 1) for size in step.shape)
    for source in _histories_in(step.args[:1]):
        if len(source.shape) == len(step.shape) and Counter(source.shape) != Counter(step.shape):
            yield from zip(step.shape, source.shape, strict=True)


def _histories_in(values: tuple) -> list[History]:
    return [leaf for leaf in leaves(values) if isinstance(leaf, History)]


def _replayed(steps: list[History], sizes: dict[Size, int]) -> Tensor:
    """A real tensor with the strides of the last step. Each step comes after those that it was made from."""
    shapes = {step: resolve_shape(step.shape, sizes) for step in steps}
    is_large = any(step.real is None and math.prod(shape) > _MAX_ELEMENTS for step, shape in shapes.items())
    device = "meta" if is_large else "cpu"
    made: dict[History, Tensor] = {}

    def real(value: Any) -> Any:
        if isinstance(value, slice):
            return slice(*map(real, (value.start, value.stop, value.step)))
        if isinstance(value, SYMBOLIC):
            return resolve(unwrap(value), sizes)
        return made[value] if isinstance(value, History) else value

    for step, shape in shapes.items():
        if step.real is not None:
            found = step.real.to(device)
        elif step.function is None:
            found = torch.zeros(shape, dtype=step.dtype, device=device)
        else:
            args, keywords = map_leaves((step.args, step.keywords), real)
            found = list(leaves([step.function(*args, **dict(keywords))]))[step.result]
        if found.shape != shape:  # Its size depends on the values. The order of its axes in memory does not.
            found = torch.empty_permuted(shape, found.dim_order(), dtype=step.dtype, device=device).zero_()
        made[step] = found
    return made[steps[-1]]
