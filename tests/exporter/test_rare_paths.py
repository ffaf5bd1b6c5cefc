"""Paths that random ids at a few lengths never take, and sizes that equal those which tracing uses."""

import numpy as np
import pytest
import torch
from torch import nn

import kvport
from graphs import WIDTH, Around
from kvport_exporter import export
from parity import assert_close, in_pieces, logits_of
from rare_models import Rare, verdict
from tiny_transformers import VOCABULARY, tiny_model

pytestmark = pytest.mark.slow


def with_head(function, vocabulary=VOCABULARY):
    module = Around(lambda m, x, ids: m.head(function(m, x, ids)))
    module.embed, module.head = nn.Embedding(vocabulary, WIDTH), nn.Linear(WIDTH, vocabulary)
    return module


@pytest.mark.parametrize("seed", [1, 3, 4, 7, 10, 18, 25, 38])
def test_a_random_model_gets_a_right_file(seed, tmp_path):
    assert verdict(Rare(seed), seed, tmp_path / "model.onnx").startswith("right")


def test_a_span_that_sees_ahead_gets_no_cache(tmp_path):
    def function(m, x, ids):
        marked = ids == 13
        allowed = torch.ones(x.shape[1], x.shape[1]).tril().bool() | (marked[:, :, None] & marked[:, None])
        return nn.functional.scaled_dot_product_attention(*m.qkv(x).chunk(3, -1), allowed)

    module, ids = with_head(function), [2, 13, 5, 6, 13, 1]
    report = export(module, tmp_path / "model.onnx", tokenizer="none", context=30)
    assert (report.cache, report.findings.causal) == ("none", False)
    assert_close(kvport.load(tmp_path / "model.onnx").logits(ids), logits_of(module, [ids])[0])


def _next_if_marked(m, x, ids):
    return torch.where((ids % 997 == 13)[..., None], nn.functional.pad(x, (0, 0, 0, 1))[:, 1:], x)


def _wrapped_if_large(m, x, ids):
    return torch.where(x[..., :1] > 3, x.roll(-1, 1), x)


def _ahead_by_table(m, x, ids):
    places = (torch.arange(x.shape[1]) - m.lags[ids]).clamp(0, x.shape[1] - 1)
    return x.gather(1, places[..., None].expand_as(x))


@pytest.mark.parametrize("function", [_next_if_marked, _wrapped_if_large, _ahead_by_table])
def test_a_rare_token_that_sees_ahead_gets_no_cache(function, tmp_path):
    module = with_head(function, 5000)
    module.register_buffer("lags", torch.ones(5000, dtype=torch.int64).index_fill(0, torch.tensor(777), -2))
    report = export(module, tmp_path / "model.onnx", tokenizer="none", context=60)
    assert (report.cache, report.findings.incremental) == ("none", False)


@pytest.mark.parametrize("experts", [1, 2, 17])
def test_any_count_of_experts_in_transformers(experts, tmp_path):
    original = tiny_model(
        "mixtral", num_local_experts=experts, num_experts_per_tok=min(experts, 2), num_hidden_layers=1
    )
    assert export(original, tmp_path / "model.onnx", tokenizer="none").cache == "kv"
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(1, 30))
    with torch.no_grad():
        expected = original(torch.tensor(ids)).logits[0].numpy()
    assert_close(in_pieces(tmp_path / "model.onnx", ids[0], [9, 1]), expected)


@pytest.mark.parametrize("experts", [1, 3, 17, 64])
def test_any_count_of_experts_by_hand(experts, tmp_path):
    def function(m, x, _):
        tokens = x.flatten(0, 1)
        weights, chosen = m.router(tokens).softmax(-1).topk(min(experts, 2))
        out = torch.zeros_like(tokens)
        for index, expert in enumerate(m.experts):
            taken, rank = torch.where(chosen == index)
            if taken.numel():
                out[taken] += weights[taken, rank, None] * expert(tokens[taken])
        return out.view_as(x)

    module = with_head(function)
    module.router, module.experts = (
        nn.Linear(WIDTH, experts),
        nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(experts)),
    )
    report = export(module, tmp_path / "model.onnx", tokenizer="none", context=30)
    assert (report.cache, report.batched) == ("kv", True)
    ids = np.random.default_rng(0).integers(WIDTH, size=(1, 30))
    assert_close(in_pieces(tmp_path / "model.onnx", ids[0], [9, 1]), logits_of(module, ids)[0])
