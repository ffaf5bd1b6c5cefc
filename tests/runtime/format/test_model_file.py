"""Exported files as they reach a user: old, foreign, damaged or too new."""

import hashlib
import pickle
import random
from pathlib import Path

import numpy as np
import onnx
import pytest

import kvport
from kvport.backend.session import Session
from kvport.cache.self_test import require_self_test
from kvport.format import model_file, sealing
from kvport.format.model_file import open_model_file
from parity import assert_close

DATA = Path(__file__).parents[2] / "data"
CASE = DATA / "checkpoints" / "nanogpt-char"


@pytest.mark.parametrize(("name", "tolerance"), [("version-1.onnx", 1e-4), ("version-1-int8.onnx", 2e-2)])
def test_files_of_format_version_1_still_open(name, tolerance):
    path, expected = DATA / "formats" / name, np.load(CASE / "expected.npz")
    open_model_file(path).verify_checksum()
    require_self_test(Session(path))
    model = kvport.load(path)
    assert_close(model.logits(expected["input_ids"][0]), expected["logits"][0], tolerance)
    assert model.generate("3 belsa", temperature=0, max_new_tokens=12).text == " vel gre asl"
    assert (model.info.defaults["top_k"], model.info.start_ids) == (200, model.tokenizer.encode("\n"))


def test_a_file_of_format_version_2_still_opens():
    path, expected = DATA / "formats" / "version-2.onnx", np.load(DATA / "formats" / "version-2.npz")
    file = open_model_file(path)
    file.verify_checksum()
    assert (file.version, {state.kind for state in file.manifest.states}) == (2, {"growing", "window", "recurrent"})
    require_self_test(Session(path))
    model, greedy = kvport.load(path), expected["greedy_ids"].tolist()
    assert_close(model.logits(expected["input_ids"]), expected["logits"])
    results = model.generate_batch([greedy[:9], greedy[:13]], temperature=0, max_new_tokens=8)
    assert [result.token_ids for result in results] == [greedy[9:17], greedy[13:]]


@pytest.mark.parametrize("kernels", ["on", "off"])
def test_a_file_of_format_version_3_still_opens(kernels, monkeypatch):
    monkeypatch.setenv("KVPORT_KERNELS", kernels)
    path, expected = DATA / "formats" / "version-3.onnx", np.load(DATA / "formats" / "version-3.npz")
    file = open_model_file(path)
    file.verify_checksum()
    assert (file.version, file.manifest.calls_own_kernels, file.manifest.states[-1].dtype) == (3, True, "float64")
    require_self_test(Session(path))
    assert_close(kvport.load(path).logits(expected["input_ids"]), expected["logits"])


def resealed(source, path, graph=None, **facts):
    """A copy whose checksums are right for what was changed."""
    file, contents = open_model_file(source), source.read_bytes()
    graph = graph or contents[: file.graph_end]
    last = file.manifest.weights[-1]
    path.write_bytes(graph + contents[file.graph_end :])
    shift = len(graph) - file.graph_end
    weights = [tensor.model_copy(update={"offset": tensor.offset + shift}) for tensor in file.manifest.weights]
    manifest = file.manifest.model_copy(update={"weights": weights, **facts})
    sealing.seal(path, len(graph), last.offset + last.length + shift, manifest)
    return path


@pytest.mark.parametrize(
    ("contents", "named"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        ((CASE / "ckpt.pt").read_bytes(), "PyTorch checkpoint"),
        (pickle.dumps({}), "pickle"),
        (b"<!DOCTYPE html><title>404</title>", "HTML"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        (b'\x02\0\0\0\0\0\0\0{"', "safetensors"),
        (onnx.helper.make_model(onnx.helper.make_graph([], "other", [], [])).SerializeToString(), "did not write"),
        ((DATA / "formats" / "version-1.onnx").read_bytes()[:50_000], "truncated"),
        (b"some notes", "not an ONNX file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named(contents, named, tmp_path):
    (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(kvport.ModelFileError, match=named):
        kvport.load(tmp_path / "model.onnx")


def test_a_newer_format_says_to_upgrade(exported, tmp_path):
    (tmp_path / "model.onnx").write_bytes(exported("nanogpt-char").read_bytes()[:-1] + b"9")
    with pytest.raises(kvport.ModelFileError, match=r"format version 9.*Upgrade kvport"):
        kvport.load(tmp_path / "model.onnx")


def test_a_manifest_past_the_limit_is_refused(exported, monkeypatch):
    path = exported("nanogpt-char")
    monkeypatch.setattr(model_file, "MAX_MANIFEST_BYTES", 100)
    with pytest.raises(kvport.ModelFileError, match="larger than the limit"):
        kvport.load(path)


@pytest.mark.parametrize("name", ["../secret_data", "/tmp/secret_data", "C:secret_data", "..\\secret_data"])
def test_external_data_is_read_only_from_beside_the_model(name, exported, tmp_path, monkeypatch):
    exported("nanogpt-char")
    monkeypatch.setattr(sealing, "hash_weights", lambda *_: None)
    data = kvport.format.manifest.ExternalData.model_construct(
        name=name, size=1, sha256=hashlib.sha256(b"x").hexdigest()
    )
    with pytest.raises(kvport.ModelFileError, match=r"external_data\.name"):
        kvport.load(resealed(exported("nanogpt-char"), tmp_path / "model.onnx", external_data=data))


def test_a_graph_cannot_name_data_elsewhere(exported, tmp_path):
    (tmp_path / "secret").write_bytes(bytes(4096))
    (tmp_path / "models").mkdir()
    source = exported("nanogpt-char")
    graph = onnx.ModelProto.FromString(source.read_bytes()[: open_model_file(source).graph_end])
    tensor = next(tensor for tensor in graph.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT)
    onnx.external_data_helper.set_external_data(tensor, "../secret", 0, len(tensor.raw_data))
    tensor.ClearField("raw_data")
    with pytest.raises(kvport.ModelFileError, match="cannot load"):
        kvport.load(resealed(source, tmp_path / "models" / "model.onnx", graph.SerializeToString()))


def test_a_link_with_an_odd_name_opens(exported, tmp_path):
    link = tmp_path / "mon modèle [1].onnx"
    link.symlink_to(exported("nanogpt-char"))
    assert kvport.load(link).generate("3 belsa", temperature=0, max_new_tokens=3).text == " ve"


def test_wrong_kernels_fail_the_self_test(exported, tmp_path):
    source = exported("nanogpt-char")
    recorded = open_model_file(source).manifest.self_test
    other = recorded.model_copy(update={"top_logits": [logit + 0.5 for logit in recorded.top_logits]})
    with pytest.raises(kvport.ModelFileError, match="fails its self-test"):
        require_self_test(Session(resealed(source, tmp_path / "model.onnx", self_test=other)))


def corrupted(contents, draw):
    start = draw.choice([draw.randrange(len(contents)), draw.randrange(6000), len(contents) - 1 - draw.randrange(6000)])
    kind, size = draw.choice(["cut", "flip", "flip", "overwrite", "drop", "insert"]), draw.choice([1, 8, 500])
    middle, rest = {
        "cut": (b"", len(contents)),
        "flip": (bytes([contents[start] ^ 1 << draw.randrange(8)]), start + 1),
        "overwrite": (bytes(byte ^ draw.randrange(1, 256) for byte in contents[start : start + size]), start + size),
        "drop": (b"", start + size),
        "insert": (draw.randbytes(size), start),
    }[kind]
    return contents[:start] + middle + contents[rest:]


@pytest.mark.parametrize(
    ("name", "precision"), [("nanogpt-char", "fp32"), ("rdt-gqa", "int4"), ("cognet-char", "fp32")]
)
def test_corruptions_end_in_a_message_or_the_right_logits_and_check_finds_each(name, precision, exported, tmp_path):
    contents, outcomes = exported(name, precision=precision).read_bytes(), set()
    right = kvport.load(exported(name, precision=precision), threads=1).logits([4, 5]).tobytes()
    for seed in range(100):
        path = tmp_path / f"{seed}.onnx"
        path.write_bytes(corrupted(contents, random.Random(seed)))
        try:
            outcomes.add(kvport.load(path, threads=1).logits([4, 5]).tobytes())
        except kvport.KvportError:
            outcomes.add("refused")
        with pytest.raises(kvport.ModelFileError):
            open_model_file(path).verify_checksum()
    assert outcomes - {right} == {"refused"}
