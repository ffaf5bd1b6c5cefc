"""Chooses the reader that a quantization config names, and runs it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kvport_common.errors import KvportError, Remedy, explained
from kvport_common.mapped import Widened, is_large, on_disk
from kvport_models.packed import PackedLinear
from kvport_models.weights.quantized import bnb, compressed, fp8, gptq
from kvport_models.weights.quantized.reader import Reader, Weights, unsupported

_READERS: dict[str, Reader] = {
    "gptq": gptq.read_gptq,
    "awq": gptq.read_awq,
    "auto-round": gptq.read_auto_round,
    "compressed-tensors": compressed.read,
    "bitsandbytes": bnb.read,
    "fp8": fp8.read_fp8,
}
_REFUSED_IF_PACKED: dict[str, Reader] = {"mxfp4": fp8.refuse_mxfp4}
_ROTATIONS = ("rotation_config", "spinquant_config")
"""auto-round's settings, in each format that it writes, for rotations that its hooks apply to the activations."""


@dataclass(frozen=True)
class Unpacked:
    """A checkpoint's tensors, with the quantized ones apart. All have the names of the float model's."""

    plain: Weights
    quantized: dict[str, Tensor | PackedLinear]
    method: str = ""

    @classmethod
    def by(cls, reader: Reader, weights: Weights, config: dict[str, Any], method: str) -> "Unpacked":
        """Run a reader. Each weight goes to disk before the next is read, so a model may outgrow memory."""
        plain, quantized = dict(weights), {}
        with explained(f"The {method} weights are incomplete, or do not fit their quantization config"):
            for name, found in reader(plain, config):
                quantized[name] = on_disk(found) if isinstance(found, Tensor) else found
        floats = {name: found for name, found in quantized.items() if isinstance(found, Tensor)}
        if is_large(floats.values()):  # transformers joins experts' weights, and these stay on disk when it does.
            quantized |= {name: Widened.of(found) for name, found in floats.items()}
        return cls(plain, quantized, method)


def read(weights: Weights, config: dict[str, Any]) -> Unpacked:
    """Unpack the weights of a folder whose quantization config is `config`. Its tensors may all be floats."""
    if not config:
        return Unpacked(weights, {})
    older = "bitsandbytes" if config.get("load_in_4bit") or config.get("load_in_8bit") else None
    method = str(config.get("quant_method", older)).lower()
    reader = _READERS.get(method) or _REFUSED_IF_PACKED.get(method)
    if reader is None:
        raise KvportError(
            f"This model's quantization_config has the quant_method {method[:40]}, and kvport reads "
            f"{', '.join(_READERS)}. Export its float original. If it is the base of an adapter, name that with "
            "--base-model. If the weights are floats and the setting is a leftover, --set quantization_config=null.",
            Remedy(source="FLOAT_ORIGINAL"),
        )
    if any(map(config.get, _ROTATIONS)):
        raise unsupported("rotations that run on the activations")
    return Unpacked.by(reader, weights, config, method)


def dumped(unpacked: Unpacked) -> Weights:
    """Return the codes, scales, zero points and groups of each layer, under the names that `kvport dump` writes."""
    layers = {name: layer for name, layer in unpacked.quantized.items() if isinstance(layer, PackedLinear)}
    if unpacked.quantized and not layers:
        raise KvportError(f"These {unpacked.method} weights are no integer codes, so there is nothing to dump.")
    parts = {"quantized_weight": "codes", "weight_norm": "scales", "weight_zero_point": "zeros", "g_idx": "groups"}
    return {
        f"{name.removesuffix('.weight')}.{part}": getattr(layer, buffer)
        for name, layer in layers.items()
        for part, buffer in parts.items()
    }
