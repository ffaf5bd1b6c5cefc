"""The table of torch operators that are recorded as primitives.

A rule has its operator's own parameters. It may call other torch operators, which are recorded in turn.
An operator with no rule is first taken apart by torch's own decompositions.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvport_exporter.capture.tensor import ORIGIN, Traced, record
from kvport_exporter.ir import ops
from kvport_exporter.ir.node import Node

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """A rule that returns NotImplemented leaves that call to the decompositions."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def as_type(x: Any, dtype: torch.dtype) -> Tensor:
    """A tensor or a Python number, as a tensor of that type."""
    if not isinstance(x, Tensor):
        return Traced(Node(ops.scalar, (x, dtype), (), dtype, ORIGIN.get()))
    return x if x.dtype == dtype else record(ops.cast, x, dtype)


def axis_of(x: Tensor, dim: int) -> int:
    return dim % max(x.ndim, 1)


def is_dependent(x: Any) -> bool:
    return isinstance(x, Traced) and x.node.dependent
