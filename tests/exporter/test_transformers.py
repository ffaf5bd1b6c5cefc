"""transformers' models, against that library's own forward pass and generation."""

import numpy as np
import pytest
import torch
import transformers

import kvport
from kvport_exporter import export
from parity import assert_close, in_pieces
from tiny_transformers import CONTEXT, VOCABULARY, tiny_model

FUSED = (
    "codegen cohere cohere2 deepseek_v3 exaone4 falcon gemma gemma2 gemma3_text glm4 gpt2 gpt_bigcode gpt_neo "
    "gpt_neox gptj granite granitemoe llama mistral mixtral nanochat nemotron olmo olmo2 olmoe opt persimmon phi "
    "phi3 qwen2 qwen2_moe qwen3 qwen3_moe smollm3 stablelm starcoder2 xglm bloom mpt gpt_oss llama4_text"
).split()
STATEFUL = ["lfm2", "mamba", "mamba2", "qwen3_5_text", "rwkv"]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("kind", FUSED + STATEFUL)
def test_tiny_model(kind, tmp_path):
    original = tiny_model(kind)
    original.save_pretrained(tmp_path / "source")
    report = export(tmp_path / "source", tmp_path / "model.onnx", tokenizer="none", context=CONTEXT)
    assert report.cache == ("state" if kind in STATEFUL else "kv")
    assert report.fused["attention"] == (2 if kind in FUSED else kind in ("lfm2", "qwen3_5_text"))
    ids = np.random.default_rng(3).integers(VOCABULARY, size=(1, CONTEXT))
    with torch.no_grad():
        expected = original(torch.tensor(ids), use_cache=False).logits[0].numpy()
    assert_close(in_pieces(tmp_path / "model.onnx", ids[0], [9, 1, 1, 3]), expected)


def greedy_tokens(name, prompt, count):
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    tokens = original.generate(**ids, do_sample=False, max_new_tokens=count, eos_token_id=None, pad_token_id=0)
    return tokens[0, ids.input_ids.shape[1] :].tolist(), original


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", SMOL, "EleutherAI/pythia-70m"])
def test_real_model(name, exported):
    expected, original = greedy_tokens(name, "Once upon a time", 64)
    model = kvport.load(exported(name))
    assert model.generate("Once upon a time", temperature=0, max_new_tokens=64, ignore_eos=True).token_ids == expected
    assert model.info.cache == "kv"
    assert model.info.fused["attention"] == model.info.fused["packed_qkv"] == original.config.num_hidden_layers
    assert exported(name).stat().st_size <= 1.05 * 4 * original.num_parameters()


@pytest.mark.hub
def test_gpt2_as_nanogpt_saves_it(tmp_path):
    expected, original = greedy_tokens("openai-community/gpt2", "Once upon a time", 64)
    weights = original.state_dict()
    for name, tensor in weights.items():
        if name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):
            weights[name] = tensor.T.contiguous()
    padded = torch.cat([weights["lm_head.weight"], torch.zeros(47, 768)])
    weights["lm_head.weight"] = weights["transformer.wte.weight"] = padded
    sizes = {"n_layer": 12, "n_head": 12, "n_embd": 768, "block_size": 1024, "bias": True, "vocab_size": 50304}
    torch.save(
        {"model": {f"_orig_mod.{name}": tensor for name, tensor in weights.items()}, "model_args": sizes},
        tmp_path / "ckpt.pt",
    )
    del original, weights

    report = export(tmp_path, tmp_path / "model.onnx")
    assert (report.cache, report.fused["attention"], report.vocab_size) == ("kv", 12, 50257)
    assert report.size_bytes <= 1.05 * 4 * report.parameters
    model = kvport.load(tmp_path / "model.onnx")
    assert model.generate("Once upon a time", temperature=0, max_new_tokens=64, ignore_eos=True).token_ids == expected
