"""Combinations of the fork's options, drawn from a seed."""

import copy
import os
import random

import numpy as np
import pytest
import torch

import kvport
from kvport_exporter import export
from kvport_models import LoadOptions, load
from kvport_models.families.nanogpt import GPT
from kvport_models.families.reallm.config import Config
from kvport_models.families.reallm.model import Transformer
from kvport_models.families.reallm.modules import ACTIVATIONS
from kvport_models.families.reallm.softmax_variants import WEIGHTINGS
from parity import assert_close, in_pieces, logits_of

SIZES = {"vocab_size": 23, "n_layer": 2, "n_head": 4, "n_embd": 24, "block_size": 20, "n_experts": 3}
FIXED = {"krmsnorm_recompute_percentage": None, "krmsnorm_quantize_type": "none"}
SOMETIMES = [False, False, True]
CHOICES = {
    "n_kv_group": [None, 1, 2],
    "window_size": [None, None, 0, 5],
    "use_post_ln": SOMETIMES,
    "use_parallel_mlp": SOMETIMES,
    "use_moe": SOMETIMES,
    "mlp_variant": ["mlp", "swiglu"],
    "activation_variant": sorted(ACTIVATIONS),
    "norm_variant_attn": ["layernorm", "rmsnorm", "rmsnorm", "prmsnorm", "krmsnorm"],
    "norm_variant_output": ["layernorm", "rmsnorm"],
    "prmsnorm_pct": [0.5],
    "use_abs_pos_embeddings": [False, True],
    "use_rotary_embeddings": [False, True],
    "rope_variant": ["rope", "soap"],
    "rope_length": [None, 2, 4],
    "use_fire_embeddings": SOMETIMES,
    "softmax_variant_attn": ["softmax"] * 4 + sorted(WEIGHTINGS),
    "div_by_seq_len": SOMETIMES,
    "linear_variant_attn": ["linear"] * 5 + ["quantized_linear", "bitlinear_1p58", "bitlinear", "kan"],
    "quantize_wte": SOMETIMES,
    "quantize_mlp_act_output": [False] * 7 + [True],
}


def is_unstable(module):
    """Whether it cannot agree with itself in float64. KAN layers divide by a range, which on two tokens can be tiny."""
    wide, rng = copy.deepcopy(module).double(), np.random.default_rng(0)
    for length in (1, 2, 2, 2, 3, 20):
        ids = rng.integers(23, size=(64, length))
        exact = logits_of(wide, ids)
        if not np.abs(logits_of(module, ids) - exact).max() <= 1e-4 * np.abs(exact).max():
            return True
    return False


@pytest.mark.parametrize("seed", range(int(os.environ.get("KVPORT_TEST_DRAWS", "24"))))
def test_export_matches_torch(seed, tmp_path):
    draw = random.Random(seed)
    options = SIZES | FIXED | {name: draw.choice(values) for name, values in CHOICES.items()}
    options["bias"] = options["linear_variant_attn"] != "quantized_linear" and draw.random() < 0.5
    positions = SIZES["block_size"] if options["use_abs_pos_embeddings"] else 0
    shapes = GPT(Transformer(Config(**options), positions, [0] if options["use_moe"] else []), 24, 23).state_dict()
    torch.manual_seed(seed)
    weights = {name: torch.randn(tensor.shape) * 0.2 + (tensor.ndim < 2) for name, tensor in shapes.items()}
    torch.save({"model": weights, "model_args": options}, tmp_path / "ckpt.pt")

    original = load(tmp_path, LoadOptions(tokenizer="none")).module
    try:
        report = export(tmp_path, tmp_path / "model.onnx", tokenizer="none")
    except kvport.KvportError:
        assert is_unstable(original)
        return
    ids = np.random.default_rng(seed).integers(23, size=(1, 20))
    expected = logits_of(original, ids)[0]
    assert_close(kvport.load(tmp_path / "model.onnx").logits(ids[0]), expected, report.parity.tolerance)
    whole_sequence = options["linear_variant_attn"] in ("bitlinear", "kan") or options["quantize_mlp_act_output"]
    if not whole_sequence and not options["div_by_seq_len"]:
        assert report.cache == "kv"
        assert_close(in_pieces(tmp_path / "model.onnx", ids[0], [3, 1]), expected, report.parity.tolerance)
