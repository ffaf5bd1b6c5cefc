"""Holds the table of rules that record torch's operators as nodes, and the helpers that rules are written with.

A rule has the parameters of its ATen operator. It calls other torch operators, which are recorded too, or makes a node:

    @rule("rsqrt")
    def _rsqrt(x):
        return record(Unary, "sqrt", x).reciprocal()

An operator with no rule is taken apart by torch's own decompositions, so write one only where those are missing, or
give a form that the passes cannot use. What is left becomes an `Opaque` node, which can only compute a table.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kvport_exporter.capture.readback.reader import READER
from kvport_exporter.capture.symbolic.fitting import fit
from kvport_exporter.capture.symbolic.guards import GUARDS, refusal
from kvport_exporter.capture.symbolic.sym_numbers import SYMBOLIC, unwrap
from kvport_exporter.capture.symbolic.tensor import TracedTensor
from kvport_exporter.capture.symbolic.torch_internals import DisableTorchFunction, outside_tracing
from kvport_exporter.ir.node import ORIGIN, Node, leaves, map_leaves
from kvport_exporter.ir.ops import Cast, Opaque
from kvport_exporter.ir.sizes import BATCH, LENGTH, Size, is_symbolic, resolve, resolve_shape, unbacked_symbols

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for these ATen operators, named with spaces between.

    A rule that returns NotImplemented leaves that call to the decompositions.
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def as_type(x: Any, dtype: torch.dtype) -> TracedTensor:
    """Return a tensor or a Python number as a traced tensor of this type."""
    if not isinstance(x, Tensor):
        return TracedTensor(READER.get().as_node(unwrap(x), dtype))
    return x if x.dtype == dtype else record(Cast, x, dtype)  # type: ignore[return-value]


def record(operator: Callable[..., Node], *fields: Any) -> TracedTensor:
    """Make a node from traced tensors and their sizes."""
    return TracedTensor(
        operator(*map_leaves(fields, lambda leaf: leaf.node if isinstance(leaf, TracedTensor) else unwrap(leaf)))
    )


def axis_of(x: Tensor, dim: int) -> int:
    """Return a dimension that may be negative as an axis from 0."""
    return dim % max(x.ndim, 1)


def is_dependent(x: Any) -> bool:
    """Return whether the value is a traced tensor that depends on the token ids."""
    return isinstance(x, TracedTensor) and x.node.data_dependent


def common_type(a: Any, b: Any) -> torch.dtype:
    """Return the type that torch promotes two tensors or numbers to."""
    return _promoted(_promotion_class(a), _promotion_class(b))


def _promotion_class(x: Any) -> tuple[torch.dtype, bool] | type:
    """Return all that type promotion looks at: a tensor's type and whether it has axes, or a number's Python type."""
    if isinstance(x, TracedTensor):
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


def record_opaque(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Record an operator that has no rule. Its result's sizes are found by calling it on meta tensors."""
    call = map_leaves((args, tuple(kwargs.items())), lambda x: x.node if isinstance(x, TracedTensor) else unwrap(x))
    known = [size for leaf in leaves(call) for size in (leaf.shape if isinstance(leaf, Node) else [leaf])]
    known = list(dict.fromkeys(filter(is_symbolic, known)))
    length = GUARDS.get().sizes[LENGTH]
    counts = {count for size in known for count in unbacked_symbols(size)}
    points = [
        {BATCH: batch, LENGTH: length + more, **dict.fromkeys(counts, 7 + batch)}
        for batch, more in ((2, 0), (3, 1024), (5, 3072))[: 3 if known else 1]
    ]
    tries = [] if counts else [_on_meta(func, call, points[0])]
    try:
        tries += [_on_meta(func, call, point) for point in points[len(tries) :]]
    except RuntimeError as error:  # These sizes are made up, so a failed check is not one of the model's own.
        raise RuntimeError(f"{ORIGIN.get()} does not take other sizes: {error}") from error

    if not all(isinstance(result, Tensor) for result in leaves([tries[0]])):  # Torch's own code asks for a shape.
        raise TypeError(f"{ORIGIN.get()} needs concrete sizes")

    def formula(*sizes: int) -> Size:
        fitting = (size for size in known if all(resolve(size, at) == n for at, n in zip(points, sizes, strict=True)))
        found = sizes[0] if len(set(sizes)) == 1 else next(fitting, None) or fit(sizes, points)
        if found is None:
            raise refusal(f"the size of {ORIGIN.get()} follows the length by no formula that could be found")
        return found

    def output(results: Any, index: int | None) -> TracedTensor:
        shape = tuple(map(formula, *(result.shape for result in results)))
        return TracedTensor(Opaque(func, call[0], call[1], index, shape, results[0].dtype))

    if isinstance(tries[0], Tensor):
        return output(tries, None)
    return tuple(output(results, index) for index, results in enumerate(zip(*tries, strict=True)))


def _on_meta(func: Any, call: tuple, sizes: dict[Size, int]) -> Any:
    def empty(leaf: Any) -> Any:
        if isinstance(leaf, Node):
            return torch.empty(resolve_shape(leaf.shape, sizes), dtype=leaf.dtype, device="meta")
        return torch.device("meta") if isinstance(leaf, torch.device) else resolve(leaf, sizes)

    with outside_tracing():
        args, keywords = map_leaves(call, empty)
        return func(*args, **dict(keywords))
