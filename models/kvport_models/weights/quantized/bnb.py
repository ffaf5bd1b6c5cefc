"""Reads bitsandbytes: nf4 and fp4, which that library dequantizes, and LLM.int8(), whose codes are kept."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from kvport_common.errors import KvportError, require_library
from kvport_models.packed import PackedLinear
from kvport_models.weights.quantized.reader import QuantizedWeights, Weights, names_with_suffix, take, unsupported

_STATES = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")
_STATISTICS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map", *_STATES)
_ROW_MAJOR = 0
_INT8_ZERO, _INT8_LARGEST = 128, 127


def read(weights: Weights, config: dict[str, Any]) -> QuantizedWeights:
    """Read both kinds of layer. Their tensors say all that the config does."""
    for name in names_with_suffix(weights, ".quant_map"):
        require_library("bitsandbytes", "A 4-bit bitsandbytes model", extra="quantized")
        import_without_hub_kernels()
        from bitsandbytes import functional

        state = functional.QuantState.from_dict(take(weights, name, _STATISTICS), torch.device("cpu"))
        codes = weights.pop(name).flatten().view(torch.uint8)  # For FSDP they are stored as another type.
        count, blocks = state.shape.numel(), state.absmax.numel()
        groups = state.state2.absmax.numel() * state.state2.blocksize if state.nested else blocks
        if len(codes) != -(-count // 2) or blocks != -(-count // state.blocksize) or groups < blocks:
            raise ValueError(f"{name} does not hold {list(state.shape)} weights")  # Its C code checks no bounds.
        yield name, functional.dequantize_4bit(codes[:, None], state)
    for name in names_with_suffix(weights, ".SCB"):
        stored = take(weights, name, ("weight", "SCB", "weight_format"))
        if stored["weight"].dtype != torch.int8 or stored.get("weight_format", _ROW_MAJOR) != _ROW_MAJOR:
            raise unsupported("a tiled 8-bit layout of bitsandbytes")
        codes = stored["weight"].view(torch.uint8) ^ _INT8_ZERO
        scales = stored["SCB"].float()[:, None] / _INT8_LARGEST
        zeros = torch.full(scales.shape, _INT8_ZERO, dtype=torch.uint8)
        yield f"{name}.weight", PackedLinear(codes, scales, zeros, torch.zeros(codes.shape[1]), 8)


def require_no_live_layers(module: torch.nn.Module) -> None:
    """Refuse a running model with bitsandbytes' layers, whose state lies outside their tensors."""
    if any(type(layer).__module__.startswith("bitsandbytes.") for layer in module.modules()):
        raise KvportError(
            f"This {type(module).__name__} runs on layers of bitsandbytes, which kvport reads from a folder. "
            "Save the model, or its adapter, with save_pretrained, and export that folder."
        )


def import_without_hub_kernels() -> None:
    """Import bitsandbytes, if it is installed, before peft or a reader does.

    On some processors its import would download a compiled kernel from the hub, and run it.
    """
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    kernels, log = sys.modules.get("kernels"), logging.getLogger("bitsandbytes")
    level = log.level
    sys.modules["kernels"] = ModuleType("kernels")  # It has no get_kernel, and bitsandbytes logs that and goes on.
    log.setLevel(logging.ERROR)
    try:
        import_module("bitsandbytes")
    finally:
        log.setLevel(level)
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
