"""Recording an operator that has no rule. Its result's sizes are found by trying it on tensors with no storage."""

from typing import Any

import torch
from torch import Tensor

from kvport_exporter.capture.control_flow.merge import fit
from kvport_exporter.capture.symbolic.guards import GUARDS, refusal
from kvport_exporter.capture.symbolic.sym_numbers import unwrap
from kvport_exporter.capture.symbolic.tensor import Traced
from kvport_exporter.capture.symbolic.torch_internals import outside_tracing
from kvport_exporter.ir.node import ORIGIN, Node, leaves, map_leaves
from kvport_exporter.ir.ops import Opaque
from kvport_exporter.ir.sizes import BATCH, LENGTH, Size, is_symbolic, resolve, resolve_shape, unbacked_symbols


def record_opaque(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    call = map_leaves((args, tuple(kwargs.items())), lambda x: x.node if isinstance(x, Traced) else unwrap(x))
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

    def output(results: Any, index: int | None) -> Traced:
        shape = tuple(map(formula, *(result.shape for result in results)))
        return Traced(Opaque(func, call[0], call[1], index, shape, results[0].dtype))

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
