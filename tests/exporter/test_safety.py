"""An export is right, or it leaves things as they were."""

import errno
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import kvport
from kvport.format.model_file import open_model_file
from kvport_exporter import export
from kvport_exporter.driver import candidate
from kvport_exporter.ir.graph import rewrite
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.ops import Constant
from kvport_exporter.ir.stateful import Attention
from kvport_exporter.onnx import writer
from parity import assert_close, stock_logits

CASE = Path(__file__).parents[1] / "data" / "checkpoints" / "nanogpt-char"
EXPECTED = np.load(CASE / "expected.npz")


@pytest.fixture
def earlier(tmp_path):
    """A file that must outlive a failed export, with nothing left beside it."""
    path = tmp_path / "model.onnx"
    path.write_bytes(b"earlier")
    yield path
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"earlier"


def damage(monkeypatch, name, rule):
    """The pass of this name also applies `rule` to every node."""

    def damaged(step):
        return replace(step, run=lambda given: replace(done := step.run(given), logits=rewrite(done.logits, rule)))

    monkeypatch.setattr(
        candidate, "PASSES", [damaged(step) if step.name == name else step for step in candidate.PASSES]
    )


def test_a_damaged_graph_fails_and_says_where(earlier, monkeypatch):
    def slightly_off(node):
        return node.replace(weight=Constant(node.weight.value * 1.001)) if isinstance(node, Linear) else None

    damage(monkeypatch, "last-positions", slightly_off)
    with pytest.raises(kvport.KvportError, match=r"nothing was written.\n.*differs from the original from position 0"):
        export(CASE, earlier)


def test_a_damaged_fusion_is_switched_off_alone_and_says_so(tmp_path, monkeypatch):
    def forgetful(node):
        return node.replace(weighting=replace(node.weighting, window=25)) if isinstance(node, Attention) else None

    damage(monkeypatch, "attention", forgetful)
    report = export(CASE, tmp_path / "model.onnx")
    assert (report.cache, report.fused["attention"]) == ("kv", 0)
    assert report.fused["norms"] and report.fused["activations"]
    assert "from position 25 on" in " ".join(report.notes)
    assert_close(stock_logits(tmp_path / "model.onnx", EXPECTED["input_ids"]), EXPECTED["logits"])


@pytest.mark.parametrize("step", ["fuse_attention", "add_kv_cache"])
def test_a_bug_of_ours_is_loud_and_never_blames_the_model(step, tmp_path, monkeypatch, bugs_logged):
    monkeypatch.setattr(candidate, step, lambda *_: len(5))
    report = export(CASE, tmp_path / "model.onnx")
    assert report.cache == ("kv" if step == "fuse_attention" else "none")
    assert "a bug in kvport (TypeError" in " ".join([*report.notes, report.cache_reason or ""])
    assert "TypeError" in bugs_logged()


@pytest.mark.parametrize(
    ("failure", "seen"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left on device"), kvport.KvportError)],
    ids=["interrupted", "full disk"],
)
def test_failure_while_writing(failure, seen, earlier, monkeypatch):
    def fail(stream, name, array):
        stream.write(b"half")
        raise failure

    monkeypatch.setattr(writer, "_append", fail)
    with pytest.raises(seen):
        export(CASE, earlier)


def test_quantization_past_the_limit(earlier):
    with pytest.raises(kvport.KvportError, match=r"KL is .* the limit 1e-06.*--precision int8"):
        export(CASE, earlier, precision="int4", max_kl=1e-6)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"precison": "int8"}, "no such option"),
        ({"precision": "int3"}, "int8"),
        ({"defaults": {"temperature": -1}}, "temperature"),
        ({"calibration_text": "a.txt"}, "needs --precision"),
        ({"quantization_data_file": "dump.pkl"}, "nothing to dump"),
    ],
)
def test_bad_options(options, reason, earlier):
    with pytest.raises(kvport.KvportError, match=reason):
        export(CASE, earlier, **options)


def test_the_source_is_never_written_over(earlier):
    with pytest.raises(kvport.KvportError, match="the source itself"):
        export(earlier, earlier)


def test_tied_weights_are_stored_once(tmp_path):
    embedding, head = torch.nn.Embedding(4000, 64), torch.nn.Linear(64, 4000, bias=False)
    head.weight = embedding.weight
    for precision, each in {"fp32": 4, "fp16": 2, "int8": 1 + 2 / 64}.items():
        report = export(torch.nn.Sequential(embedding, head), tmp_path / "model.onnx", context=8, precision=precision)
        assert report.size_bytes < 1.05 * each * embedding.weight.numel()


def test_weights_past_the_protobuf_limit_go_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "PROTOBUF_LIMIT", 100_000)
    export(CASE, tmp_path / "first" / "modèle.onnx")
    moved = (tmp_path / "first").rename(tmp_path / "else where")
    path, data = moved / "modèle.onnx", moved / "modèle.onnx_data"
    assert sorted(moved.iterdir()) == [path, data]
    assert_close(kvport.load(path).logits(EXPECTED["input_ids"][0]), EXPECTED["logits"][0])
    assert_close(stock_logits(path, EXPECTED["input_ids"]), EXPECTED["logits"])

    open_model_file(path).verify_checksum()
    data.write_bytes(b"\x01\x02" + data.read_bytes()[2:])
    with pytest.raises(kvport.KvportError, match="checksum"):
        open_model_file(path).verify_checksum()
    data.unlink()
    with pytest.raises(kvport.KvportError, match="not beside it"):
        kvport.load(path)
