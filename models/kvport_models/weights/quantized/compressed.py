"""Reads compressed-tensors, as llm-compressor writes it.

Integer codes are kept, and the library dequantizes the rest.
"""

from typing import Any

import torch
from torch import nn

from kvport_common.errors import require_library
from kvport_models.packed import PackedLinear
from kvport_models.weights.quantized.reader import (
    QuantizedWeights,
    Weights,
    drop_activation_scales,
    names_with_suffix,
    take,
    unsupported,
)

_PARTS = ("weight", *(f"weight_{part}" for part in "packed scale global_scale zero_point shape g_idx codebook".split()))
_INTEGERS = ("pack-quantized", "int-quantized", "naive-quantized")


def read(weights: Weights, config: dict[str, Any]) -> QuantizedWeights:
    """Read each layer with the scheme whose targets name it."""
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise unsupported("a sparse layout of compressed-tensors")
    for group in ((config.get("transform_config") or {}).get("config_groups") or {}).values():
        if any(not one["location"].startswith("weight_") for one in group["apply"]):
            raise unsupported("transforms that run on the activations")
    drop_activation_scales(weights)
    layers = names_with_suffix(weights, ".weight_scale")
    if not layers:
        return
    require_library("compressed_tensors", "A compressed-tensors model", extra="quantized")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationConfig

    parsed = QuantizationConfig.model_validate(_without_act_order(config))
    for name in layers:
        stored, scheme = take(weights, name, _PARTS), _scheme(name, parsed)
        layout = scheme.format or parsed.format
        is_float = "weight" in stored and stored["weight"].itemsize > 1
        if is_float or layout in ("dense", "mixed-precision"):
            layout = infer_module_format(nn.Linear, scheme)
        layout = getattr(layout, "value", layout)
        compressor, kind = BaseCompressor.get_value_from_registry(layout), scheme.weights
        has_codes = layout in _INTEGERS and kind.type == "int" and kind.strategy in ("tensor", "channel", "group")
        if "weight_g_idx" in stored and stored["weight_g_idx"].max() < 0:  # Without act-order it may be all -1.
            del stored["weight_g_idx"]
        if "weight_g_idx" in stored and (is_float or not has_codes):  # The library would ignore it.
            raise unsupported(f"act-order groups on weights that are not integer codes ({name})")
        if is_float:  # Saved uncompressed, to be rounded in each forward pass.
            stored = compressor.compress(stored, scheme)
        if stored["weight_scale"].itemsize > 1:  # The library would round each product to the scales' 16 bits.
            stored["weight_scale"] = stored["weight_scale"].float()
        if has_codes:
            yield f"{name}.weight", _codes(stored, kind)
        else:
            yield f"{name}.weight", compressor.decompress(stored, scheme)["weight"]


def _without_act_order(settings: Any) -> Any:
    """Drop each `actorder`. The library now rejects "group", which it once wrote. `weight_g_idx` holds the order."""
    if not isinstance(settings, dict):
        return settings
    return {name: _without_act_order(value) for name, value in settings.items() if name != "actorder"}


def _scheme(name: str, config: Any) -> Any:
    """Choose a layer's scheme as the library does: by its name, then by a pattern, and then by its class."""
    from compressed_tensors.utils import match_targets

    schemes = [scheme for scheme in config.config_groups.values() if scheme.weights]
    if len(schemes) == 1:
        return schemes[0]
    by_target = {target: scheme for scheme in schemes for target in scheme.targets}
    is_embedding = "embed" in name.rpartition(".")[2]
    layer = nn.Embedding(1, 1, device="meta") if is_embedding else nn.Linear(1, 1, device="meta")
    if matches := match_targets(name, layer, by_target):
        return by_target[matches[0]]
    raise ValueError(f"no scheme has {name} among its targets")


def _codes(stored: Weights, kind: Any) -> PackedLinear:
    """Keep a layer's signed codes and zero points, both shifted so that they start at 0."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    bits, scales = kind.num_bits, stored["weight_scale"]
    if "weight_packed" in stored:
        shape = torch.Size(stored["weight_shape"].tolist())
        if stored["weight_packed"].shape != (shape[0], -(-shape[1] * bits // 32)):
            raise ValueError(f"{list(stored['weight_packed'].shape)} words do not hold {list(shape)} {bits}-bit codes")
        codes = unpack_from_int32(stored["weight_packed"], bits, shape)
    else:
        codes = stored["weight"]
    outputs, inputs = codes.shape
    scales = scales.reshape(1 if kind.strategy == "tensor" else outputs, -1).expand(outputs, -1)
    zeros = torch.zeros(1, 1) if kind.symmetric else stored["weight_zero_point"]
    if zeros.dtype == torch.int32:
        zeros = unpack_from_int32(zeros, bits, scales.shape, packed_dim=0)
    groups = torch.arange(inputs) // (kind.group_size if kind.strategy == "group" else inputs)
    groups = stored.get("weight_g_idx", groups)
    codes, zeros = ((part.short() + (1 << (bits - 1))).to(torch.uint8) for part in (codes, zeros.expand(scales.shape)))
    return PackedLinear(codes, scales, zeros, groups, bits)
