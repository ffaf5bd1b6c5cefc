"""Makes the result of each operator share memory with its inputs exactly where torch's own result does.

Whether `reshape` or `contiguous` gives a view or a copy depends on strides, which traced tensors do not have. So torch
itself is asked: the calls that led to the tensor are made again, on zeros for one sequence.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from kvport_exporter.capture.symbolic.guards import GUARDS, Lengths
from kvport_exporter.capture.symbolic.memory import ComputedView, ViewOrCopy
from kvport_exporter.capture.symbolic.sym_numbers import SYMBOLIC, unwrap
from kvport_exporter.capture.symbolic.tensor import History, TracedTensor
from kvport_exporter.capture.symbolic.torch_internals import (
    DisableTorchFunction,
    outside_tracing,
    returns_a_view,
    shares_memory,
)
from kvport_exporter.ir.graph import postorder
from kvport_exporter.ir.node import Node, leaves, map_leaves
from kvport_exporter.ir.sizes import LENGTH, Shape, Size, has, resolve, resolve_shape, unbacked_symbols

_VIEW_OR_COPY = frozenset("reshape reshape_as flatten ravel".split())
_MAY_CONVERT = frozenset("to resolve_conj resolve_neg".split())
_UNDECLARED_VIEWS = frozenset(
    "einsum broadcast_tensors dropout feature_dropout alpha_dropout feature_alpha_dropout".split()
)
"""Operators with a rule here, whose schema does not say that they may return a view."""
ALWAYS_CONTIGUOUS = frozenset("linear embedding mm bmm addmm layer_norm zeros ones full empty arange".split())
"""Operators whose result is contiguous whatever they are given, so that the calls before them need not be made."""
_MAX_ELEMENTS = 1 << 24


def with_torchs_aliasing(func: Any, args: tuple, kwargs: dict[str, Any], result: Any, is_torchs_own: bool) -> Any:
    """Correct the result of a rule, which may be a view where torch makes a copy, or the other way round.

    `is_torchs_own` says that the result came from the operator's own definition in terms of others.
    """
    name = func.overloadpacket.__name__
    if isinstance(result, tuple | list):
        if returns_a_view(func):
            return result
        return (list if isinstance(result, list) else tuple)(
            with_torchs_aliasing(func, args, kwargs, one, is_torchs_own) for one in result
        )
    if not isinstance(result, TracedTensor):
        return result
    if name in _VIEW_OR_COPY and result is not args[0]:
        return view_or_copy(args[0], result.node, partial(_stays_in_place, name, result.node.shape))
    if is_torchs_own or name in _UNDECLARED_VIEWS or name in _MAY_CONVERT:
        return result
    root = result.memory.root
    if not returns_a_view(func):
        is_shared = any(isinstance(x, TracedTensor) and x.memory.root is root for x in leaves(args))
        return TracedTensor(result.node) if is_shared else result
    if root is args[0].memory.root:
        return result
    return TracedTensor(
        ComputedView(result.node, args[0].memory, lambda base: func(TracedTensor(base), *args[1:], **kwargs).node)
    )


def view_or_copy(x: TracedTensor, node: Node, is_view: Callable[[Tensor], bool]) -> TracedTensor:
    """Return a tensor that is a view of `x` if `is_view` says so.

    That is asked of a real tensor with the strides of `x`, and only once a write makes it matter.
    """
    return TracedTensor(ViewOrCopy(node, x.memory, cache(partial(ask_torch, is_view, x.history))))


def _stays_in_place(name: str, shape: Shape, real: Tensor) -> bool:
    if name == "ravel":
        return real.is_contiguous()
    sizes = [-1 if unbacked_symbols(size) else resolve(size, GUARDS.get().sizes) for size in shape]
    return shares_memory(real.reshape(sizes), real)


def note_call(results: Any, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
    """Enter the call in the history of each new tensor that it gave."""
    call = map_leaves((args, tuple(kwargs.items())), lambda x: x.history if isinstance(x, TracedTensor) else x)
    given = _histories_in(call)
    for number, result in enumerate(leaves([results])):
        if isinstance(result, TracedTensor) and (history := result.history) not in given:
            history.function, (history.args, history.keywords), history.result = function, call, number


def ask_torch(question: Callable[[Tensor], bool], x: History) -> tuple[bool | None, Lengths]:
    """Answer a question about a tensor's strides. Gives None if the answer cannot be found, or depends on the ids.

    An axis of one entry, or a slice that takes a whole axis, makes more tensors contiguous. So this also gives the
    lengths for which the answer holds.
    """
    guards, histories = GUARDS.get(), postorder([x], lambda one: _histories_in((one.args, one.keywords)))
    counts = {count for history in histories for size in history.shape for count in unbacked_symbols(size)}
    try:
        with DisableTorchFunction(), outside_tracing():
            samples = [guards.sizes | dict.fromkeys(counts, count) for count in ((1, 3) if counts else (1,))]
            answers = {question(_replayed(histories, sizes)) for sizes in samples}
    except (RuntimeError, IndexError, TypeError):
        answers = set()
    answer, lengths = answers.pop() if len(answers) == 1 else None, guards.same_answer("eq", 0)
    for history in histories:
        if history.memory.root is x.memory.root:
            for size, other in _sizes_that_may_meet(history):
                if has(size - other, LENGTH) and not unbacked_symbols(size - other):
                    same = guards.same_answer("eq", size - other)
                    if (resolve(size - other, guards.sizes) == 0) == answer:
                        lengths = lengths & same
    return answer, lengths


def _sizes_that_may_meet(history: History) -> Iterator[tuple[Size, Size]]:
    """Yield the pairs whose equality changes strides: each size and 1, and a slice's size and its source's."""
    yield from ((size, 1) for size in history.shape)
    for source in _histories_in(history.args[:1]):
        if len(source.shape) == len(history.shape) and Counter(source.shape) != Counter(history.shape):
            yield from zip(history.shape, source.shape, strict=True)


def _histories_in(values: tuple) -> list[History]:
    return [leaf for leaf in leaves(values) if isinstance(leaf, History)]


def _replayed(histories: list[History], sizes: dict[Size, int]) -> Tensor:
    """Return a real tensor with the strides of the last history. Each comes after those that it was made from."""
    shapes = {history: resolve_shape(history.shape, sizes) for history in histories}
    is_large = any(history.real is None and math.prod(shape) > _MAX_ELEMENTS for history, shape in shapes.items())
    device = "meta" if is_large else "cpu"
    made: dict[History, Tensor] = {}

    def real(value: Any) -> Any:
        if isinstance(value, slice):
            return slice(*map(real, (value.start, value.stop, value.step)))
        if isinstance(value, SYMBOLIC):
            return resolve(unwrap(value), sizes)
        return made[value] if isinstance(value, History) else value

    for history, shape in shapes.items():
        if history.real is not None:
            found = history.real.to(device)
        elif history.function is None:
            found = torch.zeros(shape, dtype=history.dtype, device=device)
        else:
            args, keywords = map_leaves((history.args, history.keywords), real)
            found = list(leaves([history.function(*args, **dict(keywords))]))[history.result]
        if found.shape != shape:  # Its size depends on the values. The order of its axes in memory does not.
            found = torch.empty_permuted(shape, found.dim_order(), dtype=history.dtype, device=device).zero_()
        made[history] = found
    return made[histories[-1]]
