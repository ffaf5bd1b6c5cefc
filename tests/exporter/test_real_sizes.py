"""What large models need: mapped weights, an early refusal, a target for quality, and a small cache."""

import io
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import kvport
from kvport_cli.output.progress import showing_progress
from kvport_common import mapped
from kvport_exporter import export
from kvport_exporter.driver import float_file, pipeline
from kvport_exporter.passes.quantize.target_kl import fewest_upgrades
from kvport_exporter.progress import Counted, silent
from kvport_models import LoadOptions, load
from parity import assert_close, in_pieces, logits_of
from tiny_transformers import VOCABULARY, tiny_model

CASE = Path(__file__).parents[1] / "data" / "checkpoints" / "nanogpt-char"
STYLES = Path(__file__).parents[1] / "user_models" / "styles.py"


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "precision", "error"), [("llama", "int4", 0.5), ("mixtral", "fp32", 1e-4)])
def test_weights_that_stay_on_disk_give_the_same_file(kind, precision, error, tmp_path, monkeypatch):
    original = tiny_model(kind, intermediate_size=48).bfloat16()
    original.save_pretrained(tmp_path / "source")
    plain = export(tmp_path / "source", tmp_path / "plain.onnx", precision=precision, tokenizer="none")
    monkeypatch.setattr(mapped, "LARGE_TENSOR", 1000)
    for module in (mapped, float_file, pipeline):
        monkeypatch.setattr(module, "LARGE_MODEL", 0)
    large = export(tmp_path / "source", tmp_path / "out" / "large.onnx", precision=precision, tokenizer="none")
    assert (large.fused, large.parameters) == (plain.fused, plain.parameters)
    assert large.fused.get("experts") == (2 if kind == "mixtral" else None)
    assert large.quality.kl == pytest.approx(plain.quality.kl, rel=0.3, abs=1e-6)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["large.onnx"]
    ids = np.arange(20)
    assert_close(in_pieces(large.path, ids, [7, 1]), in_pieces(plain.path, ids, [7, 1]), error)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nanogpt-bf16", "nanogpt-char", "own code"])
def test_other_large_checkpoints_are_kept_on_disk_too(name, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "LARGE_TENSOR", 1000)
    monkeypatch.setattr(mapped, "LARGE_MODEL", 0)
    source, options = CASE.with_name(name), {}
    if name == "own code":
        module = runpy.run_path(str(STYLES))["Stack"]().eval()
        torch.save(module.state_dict(), source := tmp_path / "stack.pt")
        options, ids = {"model": f"{STYLES}:Stack", "context": 16}, np.arange(16)[None]
        expected = logits_of(module, ids)
    else:
        ids, expected = (np.load(source / "expected.npz")[key] for key in ("input_ids", "logits"))
    with mapped.scratch_in(tmp_path):
        largest = max(load(source, LoadOptions(**options)).module.parameters(), key=torch.numel)
    places = {line.split()[0]: line for line in Path("/proc/self/maps").read_text().splitlines()}
    assert any(span.startswith(f"{largest.data_ptr():x}-") and str(tmp_path) in line for span, line in places.items())
    export(source, tmp_path / "model.onnx", **options)
    assert_close(in_pieces(tmp_path / "model.onnx", ids[0], [7, 1]), expected[0])


@pytest.mark.parametrize("lacking", ["disk", "memory"])
def test_an_export_that_cannot_fit_is_refused_before_it_starts(lacking, tmp_path, monkeypatch):
    little, stages = SimpleNamespace(free=1000, available=1000), []
    patched = [(shutil, "disk_usage")] if lacking == "disk" else [(psutil, "virtual_memory"), (psutil, "swap_memory")]
    for module, name in patched:
        monkeypatch.setattr(module, name, lambda *_: little)
    with pytest.raises(kvport.KvportError, match=rf"to int8 needs at least [\d.]+ GiB of {lacking}.* GiB .*free"):
        export(CASE, tmp_path / "model.onnx", precision="int8", progress=stages.append)
    assert stages == ["[1/5] Loading"]
    assert not list(tmp_path.iterdir())


def test_a_terminal_shows_a_bar_and_the_time_left(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    with showing_progress() as progress:
        for stage in ("Loading [a]", *(Counted("Rounding weights", done, 4) for done in range(4))):
            progress(stage)
    assert all(part in screen.getvalue() for part in ("Loading [a]", "Rounding weights", "━", "75%", "0:00:0"))


@pytest.mark.parametrize("power", [0.5, 1, 2])
@pytest.mark.parametrize("target", [0.003, 0.05, 0.15, 0.3])
def test_the_search_ends_within_the_target_and_near_it(power, target):
    harm = np.linspace(1, 0, 400) ** 3
    kl = 0.002 + 0.2 * harm**power
    count = fewest_upgrades(harm.tolist(), kl.item, target, silent)
    assert kl[count] <= target
    assert count <= np.argmax(kl <= target) + (20 if power == 1 else 100)


@pytest.mark.slow
def test_the_fastest_mix_pads_rows_where_that_saves_blocks(tmp_path):
    module = torch.nn.Sequential(torch.nn.Embedding(40, 576), torch.nn.Linear(576, 64), torch.nn.Linear(64, 40))
    report = export(module, tmp_path / "model.onnx", tokenizer="none", context=16, precision="int4", target_kl=1)
    packed = kvport.load(report.path).info.packed
    assert {(one.columns, one.block) for one in packed.values() if one.bits == 4} == {(576, 128), (64, 64)}
    assert report.quality.kl < 0.01


@pytest.mark.slow
def test_a_lower_target_buys_more_bits(exported, tmp_path):
    loose, tight = (kvport.load(exported("nanogpt-char", precision="int4", target_kl=kl)).info for kl in (1, 0.001))
    assert tight.quality.kl <= 0.001 < loose.quality.kl
    assert [matrix.bits for matrix in loose.packed.values()].count(8) == 1  # The embedding.
    assert sum(matrix.bits for matrix in tight.packed.values()) > sum(matrix.bits for matrix in loose.packed.values())
    assert kvport.load(exported("nanogpt-char", precision="int4", target_kl=1, max_kl=0.001)).info.quality.kl <= 0.001
    with pytest.raises(kvport.KvportError, match="No mix of 4 and 8 bits is within --target-kl 1e-09"):
        export(CASE, tmp_path / "model.onnx", precision="int4", target_kl=1e-9)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_kl": 0.1}, "--target-kl needs --precision int4"),
        ({"target_kl": 0.1, "precision": "int4", "calibration": "none"}, "--target-kl needs"),
        ({"target_kl": 0, "precision": "int4"}, "greater than 0"),
        ({"kv_cache": "int8", "standard_ops": True}, "--kv-cache int8 does not go with"),
    ],
    ids=str,
)
def test_options_that_do_not_go_together(options, message, tmp_path):
    with pytest.raises(kvport.KvportError, match=message):
        export(CASE, tmp_path / "model.onnx", **options)


@pytest.mark.slow
def test_an_int8_cache_keeps_only_the_window_of_a_local_layer(tmp_path):
    original = tiny_model("gemma2", max_position_embeddings=300)
    original.set_attn_implementation("eager")
    original.save_pretrained(tmp_path / "source")
    report = export(tmp_path / "source", tmp_path / "model.onnx", kv_cache="int8", tokenizer="none")
    assert report.cache == "state"
    assert 0 < report.quality.kl < 1e-3
    model = kvport.load(tmp_path / "model.onnx")
    # One of the two layers grows, by a byte for each channel of 2 heads' keys and values.
    assert model.info.state_bytes(300) - model.info.state_bytes(200) == 100 * 2 * 2 * 16
    ids = np.random.default_rng(0).integers(VOCABULARY, size=300)
    with torch.no_grad():
        expected = original(torch.from_numpy(ids)[None]).logits[0].numpy()
    for sizes in ([1], [100, 1, 7]):
        assert_close(in_pieces(tmp_path / "model.onnx", ids, sizes), expected, 0.05)
    prompts, settings = (
        [ids[:150].tolist(), ids[:9].tolist()],
        {"max_new_tokens": 40, "temperature": 0, "ignore_eos": True},
    )
    alone = [model.generate(prompt, speculate=False, **settings).token_ids for prompt in prompts]
    assert [result.token_ids for result in model.generate_batch(prompts, **settings)] == alone
