"""Writes a folder with act-order groups. It needs a release of compressed-tensors that has them, such as 0.13."""

import copy
import sys
from pathlib import Path

import numpy as np
import torch
from compressed_tensors import ModelCompressor, quantization
from compressed_tensors.quantization.utils import calculate_qparams

FOLDER = Path(__file__).parent / "compressed-tensors-act-order"
sys.path.append(str(FOLDER.parents[2]))

from tiny_transformers import tiny_model  # noqa: E402

IDS = torch.randint(96, (2, 24), generator=torch.Generator().manual_seed(0))
KIND = quantization.QuantizationArgs(num_bits=4, group_size=32, symmetric=False, actorder="group")

model = tiny_model("llama", tie_word_embeddings=True, intermediate_size=128, num_hidden_layers=1).requires_grad_(False)
reference, scheme = copy.deepcopy(model), quantization.QuantizationScheme(targets=["Linear"], weights=KIND)
config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
quantization.apply_quantization_config(model, config)
for name, layer in model.named_modules():
    if hasattr(layer, "weight_scale"):
        order = torch.randperm(layer.in_features, generator=torch.Generator().manual_seed(1))
        groups = layer.weight[:, order].unflatten(1, (-1, 32))
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), KIND)
        layer.weight_scale.data, layer.weight_zero_point.data = scale, zero
        layer.weight_g_idx.copy_(order.argsort() // 32)
        rounded = quantization.fake_quantize(layer.weight, scale, zero, KIND, g_idx=layer.weight_g_idx)
        reference.get_submodule(name).weight.copy_(rounded)
compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
compressor.compress_model(model)
model.save_pretrained(FOLDER)
compressor.update_config(FOLDER)
(FOLDER / "generation_config.json").unlink()
np.savez(FOLDER / "expected.npz", input_ids=IDS, logits=reference(IDS).logits)
