"""Making the result of each operator share memory with its inputs exactly where torch's own result does."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor

from kvport_exporter.capture.symbolic.guards import GUARDS
from kvport_exporter.capture.symbolic.memory import ComputedView, ViewOrCopy
from kvport_exporter.capture.symbolic.strides import ask_torch
from kvport_exporter.capture.symbolic.tensor import Traced
from kvport_exporter.capture.symbolic.torch_internals import returns_a_view, shares_memory
from kvport_exporter.ir.node import Node, leaves
from kvport_exporter.ir.sizes import Shape, resolve, unbacked_symbols

_VIEW_OR_COPY = frozenset("reshape reshape_as flatten ravel".split())
_MAY_CONVERT = frozenset("to resolve_conj resolve_neg".split())
_UNDECLARED_VIEWS = frozenset(
    "einsum broadcast_tensors dropout feature_dropout alpha_dropout feature_alpha_dropout".split()
)
"""Operators with a rule here, whose schema does not say that they may return a view."""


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
    if not isinstance(result, Traced):
        return result
    if name in _VIEW_OR_COPY and result is not args[0]:
        return view_or_copy(args[0], result.node, partial(_stays_in_place, name, result.node.shape))
    if is_torchs_own or name in _UNDECLARED_VIEWS or name in _MAY_CONVERT:
        return result
    root = result.memory.root
    if not returns_a_view(func):
        is_shared = any(isinstance(x, Traced) and x.memory.root is root for x in leaves(args))
        return Traced(result.node) if is_shared else result
    if root is args[0].memory.root:
        return result
    return Traced(ComputedView(result.node, args[0].memory, lambda base: func(Traced(base), *args[1:], **kwargs).node))


def view_or_copy(x: Traced, node: Node, is_view: Callable[[Tensor], bool]) -> Traced:
    """`is_view` is asked of a real tensor with the strides of `x`, and only once a write makes it matter."""
    return Traced(ViewOrCopy(node, x.memory, cache(partial(ask_torch, is_view, x.history))))


def _stays_in_place(name: str, shape: Shape, real: Tensor) -> bool:
    if name == "ravel":
        return real.is_contiguous()
    sizes = [-1 if unbacked_symbols(size) else resolve(size, GUARDS.get().sizes) for size in shape]
    return shares_memory(real.reshape(sizes), real)
