"""Writes the folders that auto-round makes, each with the logits of that library's own layers."""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[1]))

from tiny_transformers import tiny_model  # noqa: E402

IDS = torch.randint(96, (2, 24), generator=torch.Generator().manual_seed(0))
MIXED = {"model.layers.0.mlp.down_proj": {"bits": 8, "group_size": 64}, "model.layers.0.mlp.up_proj": {"bits": 2}}
FOLDERS = {
    "gptq-mixed-bits": ("llama", "auto_gptq", {"bits": 4, "group_size": 32, "layer_config": MIXED}),
    "gptq-3-bits-conv1d": ("gpt2", "auto_gptq", {"bits": 3, "group_size": 32}),
    "awq": ("qwen2", "auto_awq", {"bits": 4, "group_size": 32, "sym": False}),
    "auto-round": ("llama", "auto_round", {"bits": 4, "group_size": 32}),
    "auto-round-asymmetric": ("llama", "auto_round", {"bits": 2, "group_size": 32, "sym": False}),
    "fp8": ("llama", "fp8", {"scheme": "FP8_BLOCK", "group_size": (32, 32), "act_group_size": 32}),
}


def dequantized(saved, original, layout):
    """The float32 model whose weights are those that the library reads back from its folder."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    if layout == "fp8":
        return load(saved, dtype=torch.float32)
    model = load(original, dtype=torch.float32)
    stored = safetensors.torch.load_file(saved / "model.safetensors")
    model.load_state_dict(stored, strict=False)  # auto-round rounds the other weights to bfloat16.
    if layout == "auto_awq":
        for name in (name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")):
            parts = stored[f"{name}.qweight"], stored[f"{name}.qzeros"], stored[f"{name}.scales"].float()
            model.get_submodule(name).weight.copy_(dequantize_gemm(*parts, 4, 32).T)
        return model
    for name, layer in load(saved, quantization_config=transformers.AutoRoundConfig(backend="torch")).named_modules():
        if hasattr(layer, "qweight"):
            model.set_submodule(name, layer.float())
    return model


def write(name):
    kind, layout, settings = FOLDERS[name]
    sizes = {"n_inner": 128, "n_layer": 1} if kind == "gpt2" else {"intermediate_size": 128, "num_hidden_layers": 1}
    with tempfile.TemporaryDirectory() as work:
        tiny_model(kind, tie_word_embeddings=True, **sizes).half().save_pretrained(f"{work}/float")
        core = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(96)}, "0"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(f"{work}/float")
        run = AutoRound(f"{work}/float", iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
        run.quantize_and_save(f"{work}/out", format=layout)
        saved = next(Path(work, "out").rglob("config.json")).parent
        (HERE / name).mkdir(exist_ok=True)
        for file in ("config.json", "model.safetensors"):
            shutil.copy(saved / file, HERE / name)
        with torch.no_grad():
            model = dequantized(saved, f"{work}/float", layout)
            np.savez(HERE / name / "expected.npz", input_ids=IDS, logits=model(IDS).logits)


if __name__ == "__main__":  # auto-round starts processes, which import this file.
    for name in sys.argv[1:] or FOLDERS:
        write(name)
