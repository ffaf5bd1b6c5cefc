"""Users' own code, however it is written."""

import importlib
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import kvport
from kvport_exporter import export
from parity import assert_close, in_pieces, logits_of

MODELS = Path(__file__).parents[1] / "user_models"
STYLES = runpy.run_path(str(MODELS / "styles.py"))
IDS = np.random.default_rng(7).integers(50, size=(1, 40))

FUSED = [
    "Stack",
    "ModulePerHead",
    "EinsumSharedKeys",
    "HeadsBeforeRows",
    "MultiheadSequenceFirst",
    "Encoder",
    "BatchFirstEncoder",
    "ComplexRotary",
    "CappedWindowOddHeads",
    "WindowOnlyWhenLong",
    "MixtureOfExperts",
    "ExpertsBySlices",
    "ExpertsBySplit",
    "AlibiBaddbmm",
    "RelativeBias",
]
UNFUSED = ["KeysFirst", "MasksPadding", "KeyPaddingMask", "RunningMean"]
STATEFUL = {
    "Convolution": {"window"},
    "TokenShift": {"window", "growing"},
    "Lstm": {"recurrent"},
    "CumulativeScan": {"recurrent"},
    "FourierConvolution": {"growing"},
    "LoopOverPositions": {"recurrent"},
}


def through_checkpoint(name, folder, **options):
    torch.manual_seed(0)
    original = STYLES[name]()
    torch.save({"model": original.state_dict(), "model_args": {"block_size": 40}}, folder / "ckpt.pt")
    path = folder / "model.onnx"
    return original, path, export(folder, path, model=f"{MODELS / 'styles.py'}:{name}", **options)


@pytest.mark.parametrize("name", FUSED + UNFUSED)
def test_attention_gets_a_cache(name, tmp_path):
    original, path, report = through_checkpoint(name, tmp_path)
    assert (report.cache, report.context_length) == ("kv", 40)
    assert report.batched == (name != "HeadsBeforeRows")
    assert (report.fused["attention"], report.fused["attention_unfused"]) == ((2, 0) if name in FUSED else (0, 2))
    assert report.fused["rotary"] == (2 if name in ("ComplexRotary", "CappedWindowOddHeads") else 0)
    for sizes in ([40], [1], [3, 1, 8]):
        assert_close(in_pieces(path, IDS[0], sizes), logits_of(original, IDS)[0])


@pytest.mark.parametrize("name", STATEFUL)
def test_other_mixing_gets_state(name, tmp_path):
    original, path, report = through_checkpoint(name, tmp_path)
    assert (report.cache, report.batched) == ("state", True)
    assert "run again" not in " ".join(report.notes)
    assert {state.kind for state in report.states} == STATEFUL[name]
    for sizes in ([40], [1], [3, 1, 8]):
        assert_close(in_pieces(path, IDS[0], sizes), logits_of(original, IDS)[0])


@pytest.mark.parametrize("name", [*STATEFUL, "Bidirectional"])
def test_without_a_cache(name, tmp_path):
    original, path, report = through_checkpoint(name, tmp_path, cache="none" if name in STATEFUL else "auto")
    assert (report.cache, report.fixed_window, report.states) == ("none", False, [])
    assert ("--cache none" if name in STATEFUL else "not causal") in report.cache_reason
    for length in (1, 9, 40):
        assert_close(kvport.load(path).logits(IDS[0, :length]), logits_of(original, IDS[:, :length])[0])


def test_logits_for_the_last_position_only(tmp_path):
    original, path, report = through_checkpoint("LastPositionOnly", tmp_path)
    assert report.cache == "kv"
    with torch.no_grad():
        expected = torch.cat([original(torch.tensor(IDS[:, :end]))[0][0] for end in range(1, 41)])
    assert_close(in_pieces(path, IDS[0], [4, 1]), expected.numpy())


def test_random_model_is_refused(tmp_path):
    with pytest.raises(kvport.KvportError, match="random in eval mode"):
        through_checkpoint("AlwaysDropout", tmp_path)


def test_an_expert_that_verification_never_meets_is_there(tmp_path):
    torch.manual_seed(0)
    original = STYLES["MixtureOfExperts"](vocab_size=20_000, block_size=8)
    rare = np.array([[19_999] * 4])
    with torch.no_grad():
        original.embed.weight[19_999, 0] = 1000
        for experts in original.mlps:
            experts.router.weight[5] = torch.eye(48)[0] * 10
            experts.router.bias[5] = -55
    calls = []
    hook = original.mlps[0].experts[5].register_forward_hook(lambda *_: calls.append(1))
    logits_of(original, IDS[:, :8])
    assert not calls
    expected = logits_of(original, rare)[0]
    assert calls
    hook.remove()
    export(original, tmp_path / "model.onnx", context=8)
    assert_close(in_pieces(tmp_path / "model.onnx", rare[0], [1]), expected)


class ChangesWhenLong(STYLES["Stack"]):
    def hidden(self, ids):
        return super().hidden(ids) * (2 if ids.shape[1] > 3000 else 1)


class WideWindow(STYLES["Stack"]):
    def mix(self, layer, x):
        q, k, v = (part.transpose(1, 2) for part in self.heads(layer, x))
        band = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril().triu(-1099)
        return nn.functional.scaled_dot_product_attention(q, k, v, band).transpose(1, 2).flatten(2)


def test_a_change_of_path_beyond_what_is_verified_ends_the_context(tmp_path):
    report = export(ChangesWhenLong(block_size=5000), tmp_path / "model.onnx")
    assert (report.cache, report.context_length) == ("kv", 3000)
    assert "past 3,000 tokens" in " ".join(report.notes)


def test_a_wide_window_is_found(tmp_path):
    original, ids = WideWindow(block_size=40_000), np.random.default_rng(0).integers(50, size=(1, 1500))
    report = export(original, tmp_path / "model.onnx")
    assert report.fused["attention"] == 2
    assert_close(in_pieces(tmp_path / "model.onnx", ids[0], [1490, 1]), logits_of(original, ids)[0])


def test_a_live_module_is_left_as_it_was(tmp_path):
    original = STYLES["Encoder"]().train()
    weights, random_state = (
        {name: value.clone() for name, value in original.state_dict().items()},
        torch.get_rng_state(),
    )
    export(original, tmp_path / "model.onnx", context=40)
    assert original.training
    assert original.mask is None
    assert torch.is_grad_enabled()
    assert torch.equal(random_state, torch.get_rng_state())
    assert all(torch.equal(value, weights[name]) for name, value in original.state_dict().items())


def test_state_space_stand_in_gets_state(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(MODELS), *sys.path])
    config = importlib.import_module("taoTrain.config").ModelConfig(hidden_dim=8, num_layers=2, max_seq_length=20)
    original = importlib.import_module("taoTrain.models").get_model(config, torch.device("cpu")).eval()
    torch.save({"model_state": original.state_dict(), "config": {"model": config.model_dump()}}, tmp_path / "ckpt.pt")
    recipe = {"model": "taoTrain.models:get_model", "model_config": "taoTrain.config:ModelConfig"}
    assert export(tmp_path, tmp_path / "model.onnx", **recipe).cache == "state"
    ids = torch.tensor(IDS[:, :9])
    expected = original(input_ids=ids, attention_mask=torch.ones_like(ids), labels=None)["logits"]
    assert_close(kvport.load(tmp_path / "model.onnx").logits(IDS[0, :9]), expected[0].detach().numpy())
