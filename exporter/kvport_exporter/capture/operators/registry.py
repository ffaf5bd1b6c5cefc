"""The table of torch operators that are recorded as the graph's own.

A rule has its operator's own parameters. It may call other torch operators, which are recorded in turn.
An operator with no rule is first taken apart by torch's own decompositions.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kvport_exporter.capture.readback.reader import READER
from kvport_exporter.capture.symbolic.sym_numbers import SYMBOLIC, unwrap
from kvport_exporter.capture.symbolic.tensor import Traced
from kvport_exporter.capture.symbolic.torch_internals import DisableTorchFunction, outside_tracing
from kvport_exporter.ir.node import Node, map_leaves
from kvport_exporter.ir.ops import Cast

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """A rule that returns NotImplemented leaves that call to the decompositions."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def as_type(x: Any, dtype: torch.dtype) -> Traced:
    """A tensor or a Python number, as a tensor of that type."""
    if not isinstance(x, Tensor):
        return Traced(READER.get().as_node(unwrap(x), dtype))
    return x if x.dtype == dtype else record(Cast, x, dtype)  # type: ignore[return-value]


def record(operator: Callable[..., Node], *fields: Any) -> Traced:
    """Make a node from traced tensors and their sizes."""
    return Traced(operator(*map_leaves(fields, lambda leaf: leaf.node if isinstance(leaf, Traced) else unwrap(leaf))))


def axis_of(x: Tensor, dim: int) -> int:
    return dim % max(x.ndim, 1)


def is_dependent(x: Any) -> bool:
    return isinstance(x, Traced) and x.node.data_dependent


def common_type(a: Any, b: Any) -> torch.dtype:
    """Return the type that torch promotes two tensors or numbers to."""
    return _promoted(_promotion_class(a), _promotion_class(b))


def _promotion_class(x: Any) -> tuple[torch.dtype, bool] | type:
    """Return all that type promotion looks at: a tensor's type and whether it has axes, or a number's Python type."""
    if isinstance(x, Traced):
        return x.node.dtype, x.node.rank > 0
    if isinstance(x, Tensor):
        return x.dtype, x.ndim > 0
    return x.node.kind if isinstance(x, SYMBOLIC) else type(x)


@cache
def _promoted(*classes: Any) -> torch.dtype:
    with DisableTorchFunction(), outside_tracing():
        a, b = (
            torch.empty([1] if one[1] else [], dtype=one[0]) if isinstance(one, tuple) else one(1) for one in classes
        )
        return torch.result_type(a, b)


rule("_local_scalar_dense item")(lambda x: READER.get().item(x))
rule("is_nonzero")(lambda x: READER.get().item(x.bool()))
rule("equal")(lambda a, b: a.shape == b.shape and bool((a == b).all()))
rule("nonzero")(lambda x: READER.get().nonzero(x))
rule("_assert_async _assert_scalar _assert_tensor_metadata _linalg_check_errors")(lambda *_, **__: None)
