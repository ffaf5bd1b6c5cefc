"""Defines the interface of a quantized format's reader, and the helpers that all readers share."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from kvport_common.errors import KvportError, Remedy
from kvport_models.packed import PackedLinear

Weights = dict[str, Tensor]
QuantizedWeights = Iterator[tuple[str, Tensor | PackedLinear]]
Reader = Callable[[Weights, dict[str, Any]], QuantizedWeights]
"""Takes a checkpoint's tensors and its quantization config. It removes the tensors of each quantized weight, and
yields the weight's name in the float model with its codes or, if they are not integers, its dequantized values."""

_FOR_ACTIVATIONS = (
    *(f"{place}_{part}" for place in ("input", "output") for part in ("scale", "zero_point", "global_scale")),
    *(f"{place}_{part}" for place in ("q", "k", "v", "kv") for part in ("scale", "zero_point")),
    "activation_scale",
)


def names_with_suffix(weights: Weights, suffix: str) -> list[str]:
    """Return the names that end in `suffix`, without it."""
    return [name.removesuffix(suffix) for name in weights if name.endswith(suffix)]


def take(weights: Weights, layer: str, parts: Iterable[str]) -> Weights:
    """Remove and return those of a layer's `parts` that are stored."""
    return {part: weights.pop(f"{layer}.{part}") for part in parts if f"{layer}.{part}" in weights}


def drop_activation_scales(weights: Weights) -> None:
    """Remove the scales with which a GPU kernel would round activations and the KV cache."""
    for name in [name for name in weights if name.rpartition(".")[2] in _FOR_ACTIVATIONS]:
        del weights[name]


def unsupported(what: str) -> KvportError:
    """Return the error for a variant of a format that kvport does not read."""
    return KvportError(
        f"This model is quantized with {what}, which kvport does not read. Export its float original.",
        Remedy(source="FLOAT_ORIGINAL"),
    )
