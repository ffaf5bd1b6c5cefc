"""The options of ReaLLMASIC's fork that no trained case uses.

The logits in reallm_variants.jsonl are those of the last position, from ReaLLMASIC/nanoGPT at a5e75924, with the
weights and ids below.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from kvport_common.errors import KvportError
from kvport_models import LoadOptions, load

VARIANTS = [json.loads(line) for line in Path(__file__).with_name("reallm_variants.jsonl").read_bytes().splitlines()]
IDS = torch.tensor([[1, 4, 0, 6, 2, 2], [5, 3, 3, 1, 0, 4]])
BASE = {"n_layer": 1, "n_head": 2, "n_embd": 8, "block_size": 6, "vocab_size": 7, "use_post_ln": False}
BASE |= dict.fromkeys(["n_kv_group", "window_size", "rope_length", "krmsnorm_recompute_percentage"])


def drawn(name, shape):
    generator = np.random.RandomState(zlib.crc32(b"slope" if "activation" in name else name.encode()))
    return torch.tensor(generator.normal(*((0, 0.4) if len(shape) > 1 else (1, 0.2)), shape)).float()


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: "-".join(map(str, variant["options"].values())))
def test_variant_gives_the_original_logits(variant, save):
    weights = {name: drawn(name, shape) for name, shape in variant["shapes"].items()}
    path = save({"model": weights, "model_args": BASE | variant["options"]})
    logits = load(path, LoadOptions(tokenizer="none")).module(IDS)[:, -1].flatten()
    torch.testing.assert_close(logits, torch.tensor(variant["logits"]), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"gate": True}, "gate is random"),
        ({"quantize_wte": True, "quantize_wte_method": "stochastic_quant"}, "stochastic_quant is random"),
        ({"norm_variant_output": "krmsnorm", "krmsnorm_selection_type": "random"}, "=random is random"),
        ({"norm_variant_attn": "krmsnorm", "krmsnorm_recompute_percentage": 0.1}, "recompute_percentage.*crashes"),
        ({"use_rotary_embeddings": True, "rope_variant": "soap", "quantize_attn_act_qk_mult_k_input": True}, "soap"),
        ({"softmax_variant_attn": "squareplus"}, "squareplus gives NaN"),
        ({"softmax_variant_attn": "sparsemax"}, "sparsemax is none of"),
        ({"softmax_variant_attn": "sigsoftmax", "sigsoftmax_use_euler_base": False}, "sigsoftmax.*crashes"),
        ({"softmax_variant_attn": "exppolymax", "exppolymax_use_euler_base": False}, "exppolymax.*crashes"),
        ({"quantize_attn_act": True}, "quantize_attn_act.*NaN"),
        ({"mlp_variant": "kan"}, "mlp_variant=kan crashes"),
        ({"linear_variant_mlp": "kan"}, "kan in an expert"),
        ({"activation_variant": "glu"}, "glu crashes"),
        ({"linear_variant_q": "bitlinear_optimized"}, "bitlinear_optimized crashes"),
        ({"linear_variant_attn": "quantized_linear", "bias": True}, "quantized_linear with bias"),
        ({"linear_variant_mlp": "quantized_linear", "mlp_variant": "swiglu"}, "swiglu crashes"),
        ({"quantize_mlp_act": True, "store_activations": True, "activations_quant_method": "symmetric_quant"}, "store"),
        ({"moe_router_scheme": "noisy_top_k"}, "noisy_top_k crashes"),
    ],
)
def test_option_that_fails_in_the_original_is_refused_by_name(overrides, reason, cases):
    with pytest.raises(KvportError, match=reason):
        load(cases / "reallm-moe", LoadOptions(overrides=overrides))


def test_gate_case_is_refused_as_random(cases):
    with pytest.raises(KvportError, match="gate is random"):
        load(cases / "reallm-gate")


def test_wrap_around_is_reported_only_where_it_happens(cases):
    assert "wrap-around" in load(cases / "reallm-quant-affine").notes[0]
    assert load(cases / "reallm-quant-symmetric").notes == []


def test_quantizing_only_the_attention_weights_stays_causal(cases):
    module = load(cases / "reallm-default", LoadOptions(overrides={"quantize_attn_act_pv_mult_p_input": True})).module
    torch.testing.assert_close(module(IDS[:1, :1]), module(IDS)[:1, :1])


def test_shared_layers_stay_shared_when_quantized(cases):
    options = LoadOptions(overrides={"linear_variant_mlp": "quantized_linear"})
    first, second = load(cases / "reallm-shared-strongermax", options).module.transformer.h
    assert first.mlp.c_fc.weight is second.mlp.c_fc.weight


def test_option_of_another_version_is_refused_until_dropped(cases, save, assert_matches):
    contents = torch.load(cases / "reallm-default" / "ckpt.pt")
    contents["model_args"] |= {"use_qk_norm": True, "use_lsv": False}
    with pytest.raises(KvportError, match=r"no setting use_qk_norm, so .* another version"):
        load(save(contents))
    assert_matches(save(contents), "reallm-default", overrides={"use_qk_norm": None})
