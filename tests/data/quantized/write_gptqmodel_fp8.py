"""Writes an fp8 folder with a divisor for each row, quantized and dequantized by GPTQModel's own layers."""

import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

FOLDER = Path(__file__).parent / "fp8-divisors"
sys.path.append(str(FOLDER.parents[2]))

import quantizers  # noqa: E402, F401  # It imports bitsandbytes first, with no kernel from the hub.
from tiny_transformers import tiny_model  # noqa: E402

# isort: split
from gptqmodel.nn_modules.qlinear.fp8 import TorchFP8Linear  # noqa: E402
from gptqmodel.quantization.config import FP8Config  # noqa: E402

IDS = torch.randint(96, (2, 24), generator=torch.Generator().manual_seed(0))
SETTINGS = {"bits": 8, "group_size": -1, "sym": True, "desc_act": False}

model = tiny_model("llama", tie_word_embeddings=True, intermediate_size=128, num_hidden_layers=1).requires_grad_(False)
tensors = {name: weight.copy_(weight.half()).half() for name, weight in model.named_parameters()}
for name, linear in model.model.named_modules(prefix="model"):
    if isinstance(linear, torch.nn.Linear):
        layer = TorchFP8Linear(**SETTINGS, in_features=linear.in_features, out_features=linear.out_features)
        layer.pack_original(linear, None, None)
        linear.weight.copy_(layer.dequantize_weight(dtype=torch.float32).T)
        tensors |= {f"{name}.{part}": getattr(layer, part) for part in ("weight", "weight_scale_inv")}
model.config.quantization_config = FP8Config(offload_to_disk=False).to_dict()
model.config.save_pretrained(FOLDER)
safetensors.torch.save_file(tensors, FOLDER / "model.safetensors")
np.savez(FOLDER / "expected.npz", input_ids=IDS, logits=model(IDS).logits)
