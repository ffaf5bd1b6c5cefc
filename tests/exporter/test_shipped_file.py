"""The file that ships is judged in its own precision, and nothing about a model widens the limit but its own noise."""

import math
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional

import kvport
from graphs import WithHead, some_ids
from kvport_exporter import export
from kvport_exporter.capture.reference.agreement import TOLERANCE, errors_by_position
from kvport_exporter.capture.reference.original import Original
from kvport_exporter.driver import float_file, pipeline
from kvport_exporter.ir.graph import rewrite
from kvport_exporter.ir.stateful import Attention
from kvport_exporter.verify.parity import require_same_logits
from kvport_exporter.verify.trials import Trial
from parity import assert_close, in_pieces, logits_of


def exported(module, folder, context, **options):
    export(module, folder / "model.onnx", tokenizer="none", context=context, threads=1, **options)
    return kvport.load(folder / "model.onnx", threads=1)


def last_kl(model, module, length):
    ids = some_ids(1, length)
    wanted, found = (x[-256:].log_softmax(-1) for x in (module(ids)[0], torch.tensor(model.logits(ids[0].tolist()))))
    return float((wanted.exp() * (wanted - found)).sum(-1).mean())


def attend(m, x, turn=lambda heads: heads):
    q, k, v = m.qkv(x)[:, None].chunk(3, -1)
    return functional.scaled_dot_product_attention(turn(q), turn(k), v, is_causal=True)[:, 0]


@pytest.mark.parametrize("banned", [-1e4, -1e9, -np.inf])
def test_banned_tokens_widen_the_limit_for_no_other(banned):
    expected = np.random.default_rng(0).normal(size=(3, 50)).astype(np.float32)
    expected[:, 40:] += np.float32(banned)
    found = expected.copy()
    found[1, 7] += 2e-3
    assert (errors_by_position(found, expected) > TOLERANCE).tolist() == [False, True, False]


def test_a_common_offset_does_not_widen_the_limit():
    expected = np.random.default_rng(0).normal(size=(1, 50)).astype(np.float32) + 1000
    assert errors_by_position(expected + np.eye(1, 50, dtype=np.float32) / 100, expected) > 10 * TOLERANCE


def test_only_rounding_that_shows_widens_the_limit():
    idle = WithHead(lambda m, x, ids: m.layer(x) + (ids[..., None] / 4).floor())
    real = WithHead(lambda m, x, _: m.layer((m.layer(x.cumsum(1)) * 300).round() / 300))
    assert Original(idle, 64, None).tolerance_for(1e-3, rounds=True) == TOLERANCE
    assert Original(real, 64, None).tolerance_for(1e-3, rounds=True) > 1e-3


def test_a_wide_limit_still_needs_the_same_predictions():
    lenient = SimpleNamespace(tolerances_for=lambda errors, *_: np.full(len(errors), 0.5))
    found, expected = (np.float32([[first, 0, -8, -8, -8]]) for first in (0.5, 0))
    with pytest.raises(kvport.KvportError, match=r"differs from the original by a KL of 0.03\d* \(the limit is 0.01"):
        require_same_logits([Trial("a prompt", "prompt", (0,), found, expected)], lenient, True)


def test_a_model_that_rounds_its_activations_is_judged_by_its_predictions(tmp_path):
    def rounded(x):
        step = x.abs().amax(-1, keepdim=True) / 127
        return (x / step).round() * step

    def deep(m, x, _):
        for _ in range(8):
            x = functional.rms_norm(x + 4 * attend(m, rounded(x)), [16])
        return m.layer(x)

    model = exported(module := WithHead(deep), tmp_path, 512)
    assert model.info.cache == "kv"
    assert last_kl(model, module, 500) < 1e-3


def test_a_wrong_cache_in_the_quantized_file_alone_is_refused(tmp_path, monkeypatch):
    def forgetful(logits, *_):
        def rule(node):
            return (
                node.replace(weighting=type(node.weighting)(node.weighting.scale, window=200))
                if isinstance(node, Attention)
                else None
            )

        return rewrite(logits, rule)

    monkeypatch.setattr(pipeline, "quantize", forgetful)
    with pytest.raises(kvport.KvportError, match=r"In int8, a prompt of 2048 tokens has a KL of .* from position"):
        exported(WithHead(lambda m, x, _: m.layer(200 * attend(m, x))), tmp_path, 2048, precision="int8")
    assert not list(tmp_path.iterdir())


def test_sums_and_recurrent_state_stay_float32_in_a_float16_file(tmp_path):
    def forgetting(m, x, _):
        q, k, v = m.qkv(x).chunk(3, -1)
        total, steps = functional.logsigmoid(m.layer(x)[..., :1]).cumsum(1), torch.arange(x.size(1))
        return 4 * (q @ k.mT / 4 + total - total.mT).masked_fill(steps > steps[:, None], -math.inf).softmax(-1) @ v

    model = exported(module := WithHead(forgetting), tmp_path, 3000, precision="fp16", device="cuda")
    assert {state.dtype for state in model.info.states if state.kind == "recurrent"} == {"float32"}
    assert last_kl(model, module, 3000) < 1e-4


def test_an_int8_cache_has_the_range_of_far_positions(tmp_path):
    def rotated_and_scaled(heads):
        steps = torch.arange(heads.size(2))[:, None]
        angles = (steps * 1e5 ** (-torch.arange(8) / 8)).repeat(1, 2)
        turned = heads * angles.cos() + torch.cat([-heads[..., 8:], heads[..., :8]], -1) * angles.sin()
        return turned * (1 + steps / 1e5)

    module = WithHead(lambda m, x, _: 16 * attend(m, x, rotated_and_scaled))
    module.qkv.bias[[6, 22]] = 6.0
    model = exported(module, tmp_path, 8192, kv_cache="int8")
    assert last_kl(model, module, 8000) < 0.01


def test_float64_state_stays_float64(tmp_path):
    def moving_average(m, x, _):
        total = (x.double() + 1e6).cumsum(1)
        return m.layer((total - functional.pad(total, (0, 0, 4, 0))[:, :-4]).remainder(1e6).sin().float())

    model, ids = exported(module := WithHead(moving_average), tmp_path, 200), some_ids(1, 150)
    assert {state.dtype for state in model.info.states} == {"float64"}
    assert_close(in_pieces(tmp_path / "model.onnx", ids[0], [7, 1]), logits_of(module, ids)[0])


def test_kernels_are_chosen_by_the_installed_runtime(tmp_path, monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.24.0")
    module = WithHead(
        lambda m, x, _: functional.conv1d(functional.pad(x.mT, (2, 0)), torch.ones(16, 1, 3), groups=16).mT
    )
    info = exported(module, tmp_path, 32).info
    assert (info.cache, info.oldest_runtime["cpu"]) == ("state", "1.24")


@pytest.mark.parametrize(
    ("options", "reason"), [({"kv_cache": "int8"}, "needs fused attention"), ({"layout": "folder"}, "other state")]
)
def test_options_that_the_model_cannot_meet_are_refused_before_verification(options, reason, tmp_path, monkeypatch):
    monkeypatch.setattr(float_file, "write", lambda *_: pytest.fail("The file was written."))
    module = WithHead(lambda m, x, _: x.cumsum(1))
    with pytest.raises(kvport.KvportError, match=reason):
        export(module, tmp_path / "out", tokenizer="none", context=32, **options)
