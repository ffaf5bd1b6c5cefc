"""Loads Intel Neural Compressor's weight-only checkpoints (TEQ, RTN, GPTQ) into a transformers model."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kvport_common.errors import KvportError, Remedy, explained, nearest
from kvport_models.checkpoints.checkpoint import Checkpoint
from kvport_models.checkpoints.formats import read_settings
from kvport_models.families.huggingface import model_config, pretrained
from kvport_models.families.interface import Family
from kvport_models.options import LoadOptions
from kvport_models.packed import PackedLinear
from kvport_models.results import Built
from kvport_models.weights import quantized
from kvport_models.weights.quantized.gptq import WORD_BITS, fields
from kvport_models.weights.quantized.reader import QuantizedWeights, Weights, names_with_suffix, take
from kvport_models.weights.strict import check_shapes

_OTHER_QCONFIG = Remedy(qconfig="FILE")
_METHOD = "Neural Compressor"
_PACKED_PARTS = ("qweight", "qzeros", "scales", "g_idx", "scale_bf16_to_fp8")


@dataclass(frozen=True)
class Scheme:
    """How qconfig.json says that one layer was quantized."""

    algorithm: str
    dtype: str
    bits: int
    group_size: int


class ScaledInput(nn.Module):
    """TEQ's learned scale for each input column, in front of a linear layer."""

    input_scale: Tensor

    def __init__(self, input_scale: Tensor, linear: nn.Module) -> None:
        super().__init__()
        self.register_buffer("input_scale", input_scale)
        self.linear = linear

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x * self.input_scale)


def _schemes(checkpoint: Checkpoint, options: LoadOptions) -> dict[str, Scheme]:
    """Read each module's entry in qconfig.json, whose keys are tuples written as strings."""
    path = Path(options.qconfig or checkpoint.folder / "qconfig.json")
    if not path.is_file():
        raise KvportError(
            f"These Neural Compressor weights need their settings, and there is no {path}. Give --qconfig.",
            _OTHER_QCONFIG,
        )
    schemes = {}
    with explained(
        f"{path} is not a Neural Compressor qconfig.json", "Give the right one with --qconfig.", _OTHER_QCONFIG
    ):
        for key, entry in read_settings(path).items():
            name = re.split("['\"]", key)[1].removesuffix(".orig_layer")
            ((algorithm, given),) = entry.items()
            schemes[name] = Scheme(algorithm, str(given["dtype"]), int(given["bits"]), int(given["group_size"]))
    return schemes


def _plain_names(weights: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the weights under the base model's names, and apart from them each module's input scale."""
    scales = {name.removesuffix(".input_scale"): weights[name] for name in weights if name.endswith(".input_scale")}
    plain = {}
    for name, tensor in weights.items():
        module, wrapped, part = name.rpartition(".linear.")
        if not name.endswith(".input_scale"):
            plain[f"{module}.{part}" if wrapped and module in scales else name] = tensor
    return plain, scales


def _check_scheme(name: str, scheme: Scheme | None) -> Scheme:
    if scheme is None or scheme.dtype == "fp32":
        raise KvportError(
            f"{name} is packed, but qconfig.json does not say how. Give this run's file with --qconfig.", _OTHER_QCONFIG
        )
    if not re.fullmatch(r"int\d?", scheme.dtype) or not 1 <= scheme.bits <= 8:
        raise KvportError(
            f"{name} is quantized as {scheme.dtype} with {scheme.bits} bits. Only integers of up to 8 bits are "
            "supported: quantize with dtype='int'."
        )
    return scheme


def _unpack(name: str, stored: dict[str, Tensor], scheme: Scheme, inputs: int, outputs: int) -> PackedLinear:
    """Unpack one layer's codes. A missing part raises KeyError."""
    per_word = WORD_BITS // scheme.bits
    size = min(scheme.group_size, inputs) if scheme.group_size > 0 else inputs
    count = -(-inputs // size)
    shapes = {
        "qweight": (-(-inputs // per_word), outputs),
        "qzeros": (count, -(-outputs // per_word)),
        "scales": (count, outputs),
        **({"g_idx": (inputs,)} if "g_idx" in stored else {}),
    }
    if stored["qweight"].dtype != torch.int32 or any(stored[part].shape != shape for part, shape in shapes.items()):
        raise KvportError(
            f"The packed tensors of {name} do not fit a {inputs} × {outputs} layer of {scheme.bits} bits in groups of "
            f"{size}. Check --base-model and --qconfig; the weights must be saved with use_optimum_format=True.",
            _OTHER_QCONFIG,
        )
    groups = stored["g_idx"].long() if "g_idx" in stored else torch.arange(inputs) // size
    codes = fields(stored["qweight"].T, scheme.bits)[:, :inputs]
    zeros = (fields(stored["qzeros"], scheme.bits)[:, :outputs] + 1) & ((1 << scheme.bits) - 1)  # Stored less one.
    return PackedLinear(codes, stored["scales"].T, zeros.T, groups, scheme.bits)


def _read(weights: Weights, schemes: dict[str, Scheme], base: nn.Module | None) -> QuantizedWeights:
    """Read each packed layer. Its words may end in padding, so the base model gives its widths."""
    for name in names_with_suffix(weights, ".qweight"):
        scheme, stored = _check_scheme(name, schemes.get(name)), take(weights, name, _PACKED_PARTS)
        with explained(f"The packed tensors of {name} are incomplete", "Save the model with use_optimum_format=True."):
            widths = _stored_widths(stored, scheme) if base is None else _widths(base, name)
            layer = _unpack(name, stored, scheme, *widths)
        yield f"{name}.weight", layer


def _widths(base: nn.Module, name: str) -> tuple[int, int]:
    linears: dict[str, Any] = {
        name: module for name, module in base.named_modules() if isinstance(module, nn.Linear) or hasattr(module, "nx")
    }
    if name not in linears:
        raise KvportError(
            f"The base model has no linear layer {name}{nearest(name, linears)}. Check --base-model.",
            Remedy(base_model="NAME_OR_FOLDER"),
        )
    layer = linears[name]
    return (layer.in_features, layer.out_features) if isinstance(layer, nn.Linear) else (layer.nx, layer.nf)


def _stored_widths(stored: dict[str, Tensor], scheme: Scheme) -> tuple[int, int]:
    """Guess a layer's widths with no base model to ask. The last word's padding may be counted as columns."""
    words, outputs = stored["qweight"].shape
    inputs = words * (WORD_BITS // scheme.bits)
    if scheme.group_size > 0:
        inputs = min(inputs, len(stored["scales"]) * scheme.group_size)
    return len(stored["g_idx"]) if "g_idx" in stored else inputs, outputs


def _empty_model(checkpoint: Checkpoint, options: LoadOptions) -> tuple[pretrained.Base, Any]:
    if not options.base_model and not (checkpoint.folder / "config.json").is_file():
        raise KvportError(
            f"{checkpoint.path} holds Neural Compressor weights, which do not describe their architecture. "
            "Name the model that was quantized with --base-model NAME_OR_FOLDER.",
            Remedy(base_model="NAME_OR_FOLDER"),
        )
    base = pretrained.base_of(checkpoint, options)
    return base, pretrained.empty_model(base, checkpoint.weights, options, packing=WORD_BITS)


def _build(checkpoint: Checkpoint, options: LoadOptions) -> Built:
    schemes = _schemes(checkpoint, options)
    base, empty = _empty_model(checkpoint, options)
    weights, input_scales = _plain_names(checkpoint.weights)
    stored = quantized.Unpacked.by(partial(_read, base=empty), weights, schemes, _METHOD)
    check_shapes((f"{name}.input_scale", scale.shape, _widths(empty, name)[:1]) for name, scale in input_scales.items())
    model, notes = pretrained.load_weights(empty, stored, options)
    for name, scale in input_scales.items():
        if not (scale == 1).all():
            model.set_submodule(name, ScaledInput(scale.to(torch.float32, copy=True), model.get_submodule(name)))
    return pretrained.from_folder(model, base, options, notes)


def _quantized(checkpoint: Checkpoint, options: LoadOptions) -> dict[str, Tensor]:
    weights, input_scales = _plain_names(checkpoint.weights)
    base = _empty_model(checkpoint, options)[1] if options.base_model else None
    stored = quantized.Unpacked.by(partial(_read, base=base), weights, _schemes(checkpoint, options), _METHOD)
    return quantized.dumped(stored) | {f"{name}.input_scale": scale for name, scale in input_scales.items()}


def _settings(checkpoint: Checkpoint, options: LoadOptions) -> dict[str, Any]:
    schemes = [scheme for scheme in _schemes(checkpoint, options).values() if scheme.dtype != "fp32"]
    return {"quantization": [{**vars(scheme), "layers": schemes.count(scheme)} for scheme in dict.fromkeys(schemes)]}


def _recognises(checkpoint: Checkpoint) -> bool:
    # Other tools' GPTQ and AWQ folders use the same tensor names, and say so in their config.json.
    config = checkpoint.folder / "config.json"
    packed = any(name.endswith(".qweight") for name in checkpoint.weights)
    return packed and not (config.is_file() and model_config.quantization(checkpoint.folder, LoadOptions()))


FAMILY = Family("neural-compressor", _recognises, _settings, _build, pretrained.OPTIONS | {"qconfig"}, _quantized)
