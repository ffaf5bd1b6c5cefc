"""Steps that act only on some values. Verification aims inputs at them, and allows for those that round."""

import torch

from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import COMPARISONS, Binary, Constant, kind_of

_HUGE = 1e30
"""From here on a constant stands for infinity, and no number of a working model passes it."""
_KINDS = (COMPARISONS - {"isnan", "isinf"}) | {"maximum", "minimum"}
_STEPS = frozenset("relu sign round floor ceil floor_divide remainder fmod".split())


def is_threshold(node: Node) -> bool:
    """A comparison, clamp or rounding of values that depend on the ids."""
    return node.data_dependent and is_step(node)


def is_step(node: Node) -> bool:
    """The same, of any values."""
    if kind_of(node) not in _KINDS | _STEPS:
        return False
    limit = limit_of(node)
    return limit is None or not limit.is_floating_point() or not bool((limit.abs() >= _HUGE).all())


def limit_of(node: Node) -> torch.Tensor | None:
    """The constant that a threshold compares with."""
    if not isinstance(node, Binary):
        return None
    return next((x.value for x in (node.a, node.b) if isinstance(x, Constant)), None)


def rounds_activations(logits: Node) -> bool:
    """Whether the model rounds its own activations, so that a last bit can move one by a whole step."""

    def step_rounds(node: Node) -> bool:
        stepped = kind_of(node) in ("round", "floor", "ceil") and node.dtype.is_floating_point
        return node.data_dependent and (stepped or node.dtype in (torch.float16, torch.bfloat16))

    return any(map(step_rounds, walk(logits)))
