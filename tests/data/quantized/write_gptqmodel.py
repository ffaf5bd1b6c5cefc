"""Writes a folder with act-order and zero points, packed and dequantized by GPTQModel's own layers.

The argument is the version of the format: gptq or gptq_v2.
"""

import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

LAYOUT = sys.argv[1]
FOLDER = Path(__file__).parent / {"gptq": "gptq-act-order", "gptq_v2": "gptq-v2"}[LAYOUT]
sys.path.append(str(FOLDER.parents[2]))

import quantizers  # noqa: E402, F401  # It imports bitsandbytes first, with no kernel from the hub.
from tiny_transformers import tiny_model  # noqa: E402

# isort: split
from gptqmodel import QuantizeConfig, __version__  # noqa: E402
from gptqmodel.nn_modules.qlinear.torch import TorchLinear  # noqa: E402
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module  # noqa: E402

IDS = torch.randint(96, (2, 24), generator=torch.Generator().manual_seed(0))
SETTINGS = {"bits": 4, "group_size": 32, "sym": False, "desc_act": True}

model = tiny_model("llama", tie_word_embeddings=True, intermediate_size=128, num_hidden_layers=1).requires_grad_(False)
tensors = {name: weight.copy_(weight.half()).half() for name, weight in model.named_parameters()}
for name, linear in model.model.named_modules(prefix="model"):
    if isinstance(linear, torch.nn.Linear):
        linear.weight[3].abs_()  # Its zero points are 0, which the first version of the format cannot store as it is.
        order = torch.randperm(linear.in_features, generator=torch.Generator().manual_seed(1))
        groups = linear.weight[:, order].unflatten(1, (-1, 32))
        low = groups.amin(-1).clamp(max=0)
        scales = ((groups.amax(-1) - low) / 15).half().float()
        layer = TorchLinear(**SETTINGS, in_features=linear.in_features, out_features=linear.out_features)
        layer.pack_original(linear, scales, (-low / scales).round(), (order.argsort() // 32).int())
        layer.optimize = lambda *args, **more: None  # It would call torch.compile.
        layer.post_init()
        layer.scales = layer.scales.float()
        linear.weight.copy_(layer.dequantize_weight().T)
        layer.scales = layer.scales.half()
        if LAYOUT == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(**SETTINGS))
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{part}": getattr(layer, part) for part in ("qweight", "qzeros", "scales", "g_idx")}
meta = {"quantizer": [f"gptqmodel:{__version__}"]}
model.config.quantization_config = SETTINGS | {"quant_method": "gptq", "checkpoint_format": LAYOUT, "meta": meta}
model.config.save_pretrained(FOLDER)
safetensors.torch.save_file({name: one.contiguous() for name, one in tensors.items()}, FOLDER / "model.safetensors")
np.savez(FOLDER / "expected.npz", input_ids=IDS, logits=model(IDS).logits)
