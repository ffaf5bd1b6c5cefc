"""Folders that bitsandbytes and compressed-tensors write, each with a float model of that library's own weights."""

import copy
import json
from pathlib import Path

import transformers
from torch import nn

from kvport_models.weights.quantized.bnb import import_without_hub_kernels

import_without_hub_kernels()  # Also before peft does it.


def amend(file, **settings):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text("utf-8")) | settings), "utf-8")


def by_bitsandbytes(model, folder, **settings):
    """transformers quantizes the model as it loads it, which is how people get such a folder."""
    from bitsandbytes import functional

    model.save_pretrained(folder / "float")
    config = transformers.BitsAndBytesConfig(**settings)
    small = transformers.AutoModelForCausalLM.from_pretrained(folder / "float", quantization_config=config)
    small.save_pretrained(folder)
    reference = copy.deepcopy(model)
    for name, weight in small.named_parameters():
        if hasattr(weight, "quant_state"):
            values = functional.dequantize_4bit(weight.data, weight.quant_state)
        elif hasattr(weight, "SCB"):
            values = functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        else:
            continue
        is_conv1d = not isinstance(reference.get_submodule(name.removesuffix(".weight")), nn.Linear)
        reference.get_parameter(name).data = (values.T if is_conv1d else values).float()
    return reference


def by_compressed_tensors(model, folder, presets, ignore=("lm_head",), compress=True, **changes):
    """`presets` maps each of the library's schemes to its targets. `changes` are to the weights' settings."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    reference, model = copy.deepcopy(model), copy.deepcopy(model)
    groups = {name: quantization.preset_name_to_scheme(name, targets) for name, targets in presets.items()}
    for scheme in groups.values():
        scheme.weights = scheme.weights.model_copy(update=changes)
    config = quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore))
    quantization.apply_quantization_config(model, config, show_progress=False)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            weight, (rows, columns) = layer.weight.data, (1, 1, *layer.weight_scale.shape)[-2:]
            blocks, kind = weight.view(rows, len(weight) // rows, columns, -1), layer.quantization_scheme.weights
            scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), kind)
            layer.weight_scale.data = scale.view_as(layer.weight_scale)
            layer.weight_zero_point.data = zero.view_as(layer.weight_zero_point)
            rounded = quantization.fake_quantize(weight, layer.weight_scale, layer.weight_zero_point, kind)
            reference.get_submodule(name).weight.data = rounded.detach()
    compressor = ModelCompressor.from_pretrained_model(model)
    if compress:
        compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return reference
