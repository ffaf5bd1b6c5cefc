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


@pytest.mark.parametrize("seed", range(2))
def test_a_random_model_gets_a_right_file(seed, tmp_path):
    assert verdict(Rare(seed), seed, tmp_path / "model.onnx").startswith("right")


def test_a_span_that_sees_ahead_gets_no_cache(tmp_path):
    def function(m, x, ids):
        marked = ids == 13
        allowed = torch.ones(x.shape[1], x.shape[1]).tril().bool() | (marked[:, :, None] & marked[:, None])
        return nn.functional.scaled_dot_product_attention(*m.qkv(x).chunk(3, -1), allowed)

    module, ids = Around(function), [2, 13, 5, 6, 13, 1]
    report = export(module, tmp_path / "model.onnx", tokenizer="none", context=30)
    assert (report.cache, report.findings.causal) == ("none", False)
    assert_close(kvport.load(tmp_path / "model.onnx").logits(ids), logits_of(module, [ids])[0])


def _next_if_marked(m, x, ids):
    return torch.where((ids % 997 == 13)[..., None], nn.functional.pad(x, (0, 0, 0, 1))[:, 1:], x)


def _wrapped_if_large(m, x, ids):
    return torch.where(x[..., :1] > 5, x.roll(-1, 1), x)


def _ahead_by_table(m, x, ids):
    places = (torch.arange(x.shape[1]) - m.lags[ids]).clamp(0, x.shape[1] - 1)
    return x.gather(1, places[..., None].expand_as(x))


@pytest.mark.parametrize("function", [_next_if_marked, _wrapped_if_large, _ahead_by_table])
def test_a_rare_token_that_sees_ahead_gets_no_cache(function, tmp_path):
    module = Around(lambda m, x, ids: m.head(function(m, x, ids)))
    module.embed, module.head = nn.Embedding(5000, WIDTH), nn.Linear(WIDTH, 5000)
    module.register_buffer("lags", torch.ones(5000, dtype=torch.int64).index_fill(0, torch.tensor(777), -2))
    report = export(module, tmp_path / "model.onnx", tokenizer="none", context=60)
    assert (report.cache, report.findings.incremental) == ("none", False)


FAR = 1100
LATE_MASKS = {  # Each is causal on every shorter text.
    "late queries see all": lambda query, key: (key <= query) | (query >= FAR),
    "far keys show": lambda query, key: (key <= query) | (key - query >= FAR),
    "late blocks": lambda query, key: (key <= query) | ((query >= FAR) & (key // 8 == query // 8)),
}


def _masked(m, x, allowed):
    q, k, v = m.qkv(x).chunk(3, -1)
    return (q @ k.mT / 4).masked_fill(~allowed, -torch.inf).softmax(-1) @ v


def _summed(m, x, allowed):
    q, k, v = m.qkv(x)[..., :6].chunk(3, -1)
    terms = (q[:, :, None] + k[:, None]).sigmoid() * allowed[..., None] * v[:, None]
    return terms.sum(2).repeat(1, 1, WIDTH // 2) / 30


def _late_shift(m, x, ids):
    steps = torch.arange(x.shape[1])
    return x[:, torch.where(steps < FAR, steps // 2, steps + 1).clamp(max=x.shape[1] - 1)]


def _with_mask(mix, name):
    def function(m, x, ids):
        steps = torch.arange(x.shape[1])
        return mix(m, x, LATE_MASKS[name](steps[:, None], steps))

    return pytest.param(function, id=f"{mix.__name__} {name}")


@pytest.mark.parametrize(
    "function", [*(_with_mask(_masked, name) for name in LATE_MASKS), _with_mask(_summed, "late blocks"), _late_shift]
)
def test_what_sees_ahead_only_in_a_long_text_gets_no_cache(function, tmp_path):
    module, ids = Around(function), np.random.default_rng(0).integers(WIDTH, size=FAR + 100).tolist()
    report = export(module, tmp_path / "model.onnx", tokenizer="none", context=len(ids))
    assert (report.cache, report.findings.incremental) == ("none", False)
    assert_close(kvport.load(tmp_path / "model.onnx").logits(ids), logits_of(module, [ids])[0])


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

    module = Around(function)
    module.router, module.experts = (
        nn.Linear(WIDTH, experts),
        nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(experts)),
    )
    report = export(module, tmp_path / "model.onnx", tokenizer="none", context=30)
    assert (report.cache, report.batched) == ("kv", True)
    ids = np.random.default_rng(0).integers(WIDTH, size=(1, 30))
    assert_close(in_pieces(tmp_path / "model.onnx", ids[0], [9, 1]), logits_of(module, ids)[0])
