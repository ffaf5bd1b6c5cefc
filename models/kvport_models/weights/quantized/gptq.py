"""Reads GPTQ and AWQ: integer codes in 32-bit words, with a scale and a zero point for each group of columns.

Their libraries are built around GPU kernels, so the words are unpacked here.
"""

from typing import Any

import torch
from torch import Tensor

from kvport_models.packed import PackedLinear
from kvport_models.weights.quantized.reader import QuantizedWeights, Weights, names_with_suffix, take, unsupported

WORD_BITS = 32
_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]
"""The field of a word that holds each of its eight outputs."""


def read_gptq(weights: Weights, config: dict[str, Any]) -> QuantizedWeights:
    """Read `qweight` [inputs / codes in a word, outputs]. With act-order, `g_idx` gives each input its group."""
    layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    others = [name for name in ("is_marlin_format", "rotation", "adapter") if config.get(name)]
    for name in names_with_suffix(weights, ".qweight"):
        if layout not in ("gptq", "gptq_v2") or others:
            raise unsupported(f"GPTQ's {others[0]}" if others else f"GPTQ's {layout[:40]} layout")
        stored = take(weights, name, _PARTS)
        bits = _bits(stored, allowed=(2, 3, 4, 8))
        codes = _stream(stored["qweight"].T, bits)
        zeros = _stream(stored["qzeros"], bits) if layout == "gptq_v2" else _v1_zeros(stored["qzeros"], bits, config)
        yield f"{name}.weight", _layer(codes, zeros, stored, bits, config)


def read_awq(weights: Weights, config: dict[str, Any]) -> QuantizedWeights:
    """Read AWQ's GEMM layout: `qweight` [inputs, outputs / 8], with the outputs of each word interleaved."""
    layout = str(config.get("version") or config.get("format") or "gemm").lower()
    for name in names_with_suffix(weights, ".qweight"):
        if layout != "gemm":
            raise unsupported(f"AWQ's {layout[:40]} layout")
        stored = take(weights, name, _PARTS)
        bits = _bits(stored, allowed=(4,))
        codes, zeros = (
            fields(stored[part], bits).unflatten(1, (-1, 8))[..., _AWQ_FIELDS].flatten(1)
            for part in ("qweight", "qzeros")
        )
        yield f"{name}.weight", _layer(codes.T, zeros, stored, bits, config)
    if scaled := names_with_suffix(weights, ".scales"):
        raise unsupported(f"AWQ's scales on an activation function ({scaled[0]})")


def read_auto_round(weights: Weights, config: dict[str, Any]) -> QuantizedWeights:
    """Read auto-round's own folders, which name one of the two layouts as their `packing_format`."""
    packing = str(config.get("packing_format")).removeprefix("auto_round:")
    layouts = {"auto_gptq": "gptq", "gptqmodel": "gptq_v2", "auto_round": "gptq_v2", "auto_awq": "gemm"}
    if packing not in layouts or config.get("data_type", "int") != "int":
        raise unsupported(f"auto-round's packing {packing[:40]} of the type {str(config.get('data_type'))[:40]}")
    reader = read_awq if packing == "auto_awq" else read_gptq
    return reader(weights, {"format": layouts[packing], "group_size": config.get("group_size")})


def fields(words: Tensor, bits: int) -> Tensor:
    """Split each row of int32 words into fields, lowest bits first. No field crosses from one word to the next."""
    shifts = range(0, WORD_BITS - bits + 1, bits)
    return torch.stack([((words >> shift) & ((1 << bits) - 1)).to(torch.uint8) for shift in shifts], -1).flatten(1)


def _stream(words: Tensor, bits: int) -> Tensor:
    """Split each row of words into fields that follow each other with no gap, as 3-bit codes do across words."""
    if WORD_BITS % bits == 0:
        return fields(words, bits)
    digits = fields(words, 1).unflatten(1, (-1, bits))
    return (digits << torch.arange(bits, dtype=torch.uint8)).sum(-1, dtype=torch.uint8)


def _v1_zeros(words: Tensor, bits: int, config: dict[str, Any]) -> Tensor:
    """Read zero points that are stored less one. GPTQModel subtracts from whole words, so a 0 borrows from the next."""
    if "gptqmodel" in str((config.get("meta") or {}).get("quantizer")).lower() and WORD_BITS % bits == 0:
        return fields(words + sum(1 << shift for shift in range(0, WORD_BITS, bits)), bits)
    return (_stream(words, bits) + 1) & ((1 << bits) - 1)


def _bits(stored: Weights, allowed: tuple[int, ...]) -> int:
    """Read a layer's bits from its shapes, since a config may give layers different ones by patterns of its own."""
    if stored["qweight"].dtype != torch.int32:
        raise unsupported(f"words of {stored['qweight'].dtype}")
    bits = stored["qzeros"].shape[1] * WORD_BITS // stored["scales"].shape[1]
    if bits not in allowed:
        raise unsupported(f"codes of {bits} bits")
    return bits


def _layer(codes: Tensor, zeros: Tensor, stored: Weights, bits: int, config: dict[str, Any]) -> PackedLinear:
    """Make the layer of `codes` [outputs, inputs] and `zeros` [groups, outputs]."""
    count, outputs = stored["scales"].shape
    groups = stored["g_idx"] if "g_idx" in stored else _groups(codes.shape[1], count, config.get("group_size"))
    return PackedLinear(codes[:, : len(groups)], stored["scales"].T.float(), zeros[:, :outputs].T, groups, bits)


def _groups(inputs: int, count: int, stated: Any) -> Tensor:
    """Give each input its group. A layer whose size is not the stated one has the power of two that fits."""
    sizes = [stated] if isinstance(stated, int) and stated > 0 else []
    for size in (*sizes, *(1 << power for power in range(inputs.bit_length() + 1))):
        if -(-inputs // size) == count:
            return torch.arange(inputs) // size
    raise ValueError(f"{inputs} inputs do not make {count} groups of {stated}")
