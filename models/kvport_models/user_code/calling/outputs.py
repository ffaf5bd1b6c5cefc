"""Describes what a forward pass returns, and what must still be applied to it to give the logits."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

_DEPTH = 3


@dataclass(frozen=True)
class OutputOp:
    """One operation on the last axis of an output, such as the head."""

    description: str
    apply: Callable[[nn.Module, Tensor], Tensor] | None
    """Takes the model and the tensor. None if the operation needs something that neither holds."""
    has_weights: bool = False


@dataclass(frozen=True)
class OutputUse:
    """Records that a script passed one output of its model on to its loss or its sampler."""

    key: str
    keys: frozenset[str]
    """The keys of all the outputs of that call."""
    ops: tuple[OutputOp, ...]
    function: str
    """The torch function that took it."""
    width: int
    targets: Tensor | None = None
    """The targets of a loss, negative where they do not count."""

    @property
    def is_loss(self) -> bool:
        """Whether a loss function took it."""
        return self.function in ("cross_entropy", "nll_loss")


LOGARITHM = OutputOp("the logarithm", lambda model, x: x.clamp(min=torch.finfo(torch.float32).tiny).log())


def head(name: str) -> OutputOp:
    """Return the op that applies the model's submodule of this name."""
    return OutputOp(f"the layer {name}", lambda model, x: model.get_submodule(name)(x), has_weights=True)


def tensors_in(result: Any, key: str = "", depth: int = 0) -> dict[str, Tensor]:
    """Return the tensors of a result that have the rank of logits, under keys such as "0", "logits" or "1.aux"."""
    if isinstance(result, Tensor):
        return {key or "0": result} if result.is_floating_point() and result.ndim in (2, 3) else {}
    found: dict[str, Tensor] = {}
    for name, part in _parts(result).items() if depth < _DEPTH else ():
        found |= tensors_in(part, f"{key}.{name}" if key else str(name), depth + 1)
    return found


def is_vocabulary(width: int, sizes: Collection[int]) -> bool:
    """Return whether logits for one of these vocabularies may have this width.

    A head may be padded, or lack a few ids.
    """
    return any(0.9 * size <= width <= max(1.1 * size, size + -size % 128) for size in sizes)


def is_probabilities(values: Tensor) -> bool:
    """Return whether each row is non-negative and sums to 1."""
    return bool((values >= 0).all() and ((values.sum(-1) - 1).abs() < 1e-3).all())


def close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Return whether two tensors agree, to within a share of the largest expected value."""
    limit = tolerance * float(expected.nan_to_num(0, 0, 0).abs().max())
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=0, atol=limit)


def _parts(result: Any) -> Mapping[Any, Any]:
    if isinstance(result, Mapping):
        return result
    if isinstance(result, tuple | list):
        return dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    if hasattr(result, "logits"):
        return {**getattr(result, "__dict__", {}), "logits": result.logits}
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return vars(result) if isinstance(result, SimpleNamespace) else {}
