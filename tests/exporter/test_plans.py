"""How an export steps down, and what it says when it has to."""

import numpy as np
import pytest
import torch

import kvport
from graphs import VOCABULARY, WithHead
from kvport_exporter import export
from parity import assert_close, in_pieces, logits_of

pytestmark = pytest.mark.slow


def exported_with(function, path, context, **options):
    """Export, and compare the file with the module on a text as long as its context that starts with token 13."""
    module = WithHead(function)
    report = export(module, path, tokenizer="none", context=context, **options)
    ids = [13, *np.random.default_rng(0).integers(VOCABULARY, size=report.context_length - 1).tolist()]
    assert_close(kvport.load(path).logits(ids), logits_of(module, [ids])[0])
    return report


def in_chunks(x, last_start):
    """A loop over chunks whose state is reset from `last_start` on."""
    state, outputs = torch.zeros_like(x[:, 0]), []
    for start in range(0, x.shape[1], 8):
        outputs.append(x[:, start : start + 8].cumsum(1) / 4 + state[:, None])
        state = outputs[-1][:, -1].tanh() * (start < last_start)
    return torch.cat(outputs, 1)


def test_a_shorter_context_may_use_a_later_trace(tmp_path):
    report = exported_with(lambda m, x, _: in_chunks(x, 200), tmp_path / "model.onnx", 5000)
    assert (report.cache, report.context_length) == ("state", 200)


def test_a_fixed_window_may_branch_on_the_first_token(tmp_path):
    def function(m, x, ids):
        return in_chunks(x * 2 if ids[0, 0] == 13 else x, 100)

    report = exported_with(function, tmp_path / "model.onnx", 48)
    assert (report.fixed_window, report.context_length) == (True, 48)


def test_a_shorter_context_gives_its_own_reason_for_having_no_cache(tmp_path):
    def function(m, x, _):
        return (x.relu() if x.shape[1] > 40 else x) + x.mean(1, keepdim=True)

    report = exported_with(function, tmp_path / "model.onnx", 60)
    assert report.context_length == 40 and "not causal" in report.cache_reason


def test_a_refusal_names_the_context_at_which_a_loop_can_be_unrolled(tmp_path):
    def function(m, x, _):
        outputs = [x[:, 0]]
        for t in range(1, x.shape[1]):
            outputs.append((x[:, t] + outputs[t // 2]).tanh())
        return torch.stack(outputs, 1)

    with pytest.raises(kvport.KvportError, match="No way of exporting") as refusal:
        export(WithHead(function), tmp_path / "model.onnx", tokenizer="none", context=5000)
    assert refusal.value.remedy.options == {"context": 4096}


def test_ids_that_serve_as_keys_stay_exact_in_fp16(tmp_path):
    def function(m, x, ids):
        (q, k, v), names = m.qkv(x).chunk(3, -1), ids + 4096
        allowed = (names[:, None] == names[..., None]).tril()
        return (q @ k.mT / 4).masked_fill(~allowed, -1e4).softmax(-1) @ v

    module, ids = WithHead(function), np.random.default_rng(0).integers(VOCABULARY, size=30)
    report = export(module, tmp_path / "model.onnx", tokenizer="none", context=30, precision="fp16")
    assert report.cache == "kv" and "int64" in {state.dtype for state in report.states}
    assert "10,000" in " ".join(report.assumed)
    assert_close(in_pieces(tmp_path / "model.onnx", ids, [9, 1]), logits_of(module, [ids.tolist()])[0], 1e-2)


def test_a_single_token_that_is_scaled_apart_keeps_its_own_path(tmp_path):
    module = WithHead(lambda m, x, ids: x.cumsum(1) * 1.5 if ids.shape[1] == 1 else x.cumsum(1))
    assert export(module, tmp_path / "model.onnx", tokenizer="none", context=30).cache == "none"
    for ids in ([3], [3, 4]):
        assert_close(kvport.load(tmp_path / "model.onnx").logits(ids), logits_of(module, [ids])[0], 1e-4)


def test_padding_to_chunks_costs_no_cache_in_a_context_of_two_chunks(tmp_path):
    def function(m, x, ids):
        length = x.shape[1]
        x = torch.nn.functional.pad(x, (0, 0, 0, -length % 32)) if length % 32 else x
        return x.cumsum(1)[:, :length].tanh() + m.layer(x.cumsum(1).tanh().cumsum(1))[:, :length]

    module, ids = WithHead(function), np.random.default_rng(0).integers(VOCABULARY, size=50)
    report = export(module, tmp_path / "model.onnx", tokenizer="none", context=64)
    assert (report.cache, report.context_length) == ("state", 64) and "run again" not in " ".join(report.notes)
    assert_close(in_pieces(tmp_path / "model.onnx", ids, [9, 1]), logits_of(module, [ids.tolist()])[0], 1e-4)


def test_a_rare_step_at_a_set_of_lengths_ends_the_context_and_gets_no_fixed_window(tmp_path):
    module = WithHead(lambda m, x, ids: x.cumsum(1).clamp(max=500) if ids.shape[1] in {37, 44} else x.cumsum(1))
    report = export(module, tmp_path / "model.onnx", tokenizer="none", context=48)
    assert (report.cache, report.context_length) == ("state", 36)


def test_each_length_that_only_a_survey_finds_is_verified(tmp_path):
    """The shortest and the longest of them agree with the graph, and do not stand for the one between."""

    def function(m, x, ids):
        return x.cumsum(1) * (1.5 if ids.shape[1] == 37 else 1.0) if ids.shape[1] in {9, 37, 44} else x.cumsum(1)

    report = export(WithHead(function), tmp_path / "model.onnx", tokenizer="none", context=48)
    assert (report.cache, report.context_length) == ("state", 36)


def test_a_doubling_scan_is_not_cut_short_where_samples_forget_quickly(tmp_path):
    def function(m, x, ids):
        decay, gap, length = x.sigmoid() / 4 + (x - 50).relu().clamp(max=0.75), 1, x.shape[1]
        while gap < length:
            x = x + decay * torch.nn.functional.pad(x, (0, 0, gap, 0))[:, :length]
            decay, gap = decay * torch.nn.functional.pad(decay, (0, 0, gap, 0))[:, :length], 2 * gap
        return x + x.mean(1, keepdim=True)

    with pytest.raises(kvport.KvportError, match="takes more iterations for a longer text"):
        export(WithHead(function), tmp_path / "model.onnx", tokenizer="none", context=100)
