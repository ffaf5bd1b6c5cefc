"""Files are read without running their code, and bad ones are named."""

import argparse
import collections
import dataclasses
import enum
import gzip
import io
import json
import os
import pathlib
import pickle
import random
import sys
import types
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from kvport_common.errors import KvportError
from kvport_models import LoadOptions, describe, load
from kvport_models.checkpoints.formats import read_file

FORMATS = [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}]


@dataclasses.dataclass(slots=True)
class Training:
    rate: float = 0.1


class Mode(enum.Enum):
    fast = "fast"


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture(autouse=True)
def picklable(monkeypatch):
    """Pickle looks classes up by module name, and pytest's importer does not register every parent."""
    monkeypatch.setitem(sys.modules, "trainer", types.SimpleNamespace(Training=Training, Mode=Mode))
    for kind in (Training, Mode):
        monkeypatch.setattr(kind, "__module__", "trainer")


def archive(path, pickled, source=None, compression=zipfile.ZIP_STORED):
    """A torch archive with this pickle, and the storages of `source`."""
    with zipfile.ZipFile(path, "w", compression) as out:
        out.writestr("ckpt/data.pkl", pickled)
        for name in source.namelist() if source else ():
            if "/data/" in name:
                out.writestr("ckpt/" + name.partition("/")[2], source.read(name))
    return path


def pickle_of(source):
    return source.read(next(name for name in source.namelist() if name.endswith("data.pkl")))


@pytest.mark.parametrize("how", FORMATS)
def test_objects_become_plain_values_and_no_code_runs(how, nanogpt, save, tmp_path, assert_matches):
    nanogpt["model_args"] = argparse.Namespace(**{**nanogpt["model_args"], "n_layer": np.int64(2), "bias": np.True_})
    nanogpt["trap"] = MakesFolder(tmp_path / "ran")
    nanogpt["extra"] = {
        "training": Training(),
        "mode": Mode.fast,
        "path": pathlib.PurePosixPath("/data/run"),
        "loss": np.float32(0.5),
        "name": np.str_("run"),
        "counts": collections.defaultdict(int, a=1),
        "device": torch.device("cuda:1"),
        "dtype": torch.bfloat16,
    }
    path = save(nanogpt, **how)
    assert_matches(path)
    assert read_file(path)["extra"] == {
        "training": {"rate": 0.1},
        "mode": "fast",
        "path": "/data/run",
        "loss": 0.5,
        "name": "run",
        "counts": {"a": 1},
        "device": "cuda",
        "dtype": torch.bfloat16,
    }
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("how", FORMATS)
def test_tensors_read_as_saved(how, save):
    base = torch.arange(24.0).view(4, 6)
    tagged = torch.nn.Parameter(base.clone())
    tagged.no_decay = True
    tensors = [base.T, base[1:, ::2], base.bfloat16(), base > 3, torch.empty(0, 3), torch.tensor(7), tagged]
    tensors += [torch.complex(base, base).conj(), base[0].expand(5, 6)]
    tensors += [] if "_use_new_zipfile_serialization" in how else [base.to(torch.uint16)]
    for read, saved in zip(read_file(save(tensors, **how)), tensors, strict=True):
        assert read.dtype == saved.dtype and torch.equal(read, saved)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_saved_on_a_gpu_and_zipped_again(compression, cases, tmp_path, assert_matches):
    with zipfile.ZipFile(cases / "nanogpt-char" / "ckpt.pt") as source:
        pickled = pickle_of(source).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0")
        assert pickled != pickle_of(source)
        assert_matches(archive(tmp_path / "gpu.pt", pickled, source, compression))


@pytest.mark.parametrize("how", FORMATS[:2])
@pytest.mark.filterwarnings("ignore")
def test_module_pickled_whole(how, save):
    module = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.BatchNorm1d(3))
    module.register_buffer("scratch", torch.ones(2), persistent=False)
    assert [tensor["name"] for tensor in describe(save(module, **how))["tensors"]] == list(module.state_dict())


def zipped(*names):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as out:
        for name in names:
            out.writestr(name, "x")
    return data.getvalue()


FOREIGN = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "HTML page": b"<!DOCTYPE html><title>404</title>",
    "JSON file": b'{"n_layer": 2}',
    "text file": "Première ligne\r\n".encode(),
    "a pickle, not": pickle.dumps({"stoi": {}}),
    "gzip archive": gzip.compress(b"x"),
    "GGUF": b"GGUF\x03\0\0\0",
    "ONNX model": b"\x08\x0a\x12\x07pytorch",
    "TorchScript": zipped("m/data.pkl", "m/constants.pkl"),
    "npz archive": zipped("a.npy"),
    "zip archive, but not": zipped("notes.txt"),
    "truncated or damaged": safetensors.torch.save({"w": torch.ones(9, 9)})[:-5],
    "unknown format": bytes(range(256)),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_foreign_file_is_named(kind, tmp_path):
    (tmp_path / "ckpt.pt").write_bytes(FOREIGN[kind])
    with pytest.raises(KvportError, match=f"ckpt.pt.*{kind}|ckpt.pt {kind}"):
        load(tmp_path)


@pytest.mark.parametrize("how", FORMATS[:2])
@pytest.mark.parametrize("share", [0.001, 0.01, 0.5, 0.9999])
def test_truncated_file_is_named(share, how, nanogpt, save):
    path = save(nanogpt, **how)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(KvportError, match="truncated or damaged"):
        load(path)


@pytest.mark.parametrize("contents", [[1, 2], torch.ones(2, 2), {"step": 3}, {}])
def test_saved_object_without_weights(contents, save):
    with pytest.raises(KvportError, match=r"state.dict"):
        load(save(contents))


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        place = rng.randrange(len(data))
        data[place] = rng.choice([rng.randrange(256), data[place] ^ 1 << rng.randrange(8), 0, 255])
    return bytes(data)


@pytest.mark.parametrize("case", ["nanogpt-bf16", "reallm-quant-affine", "reallm-moe", "cognet-bpe", "rdt-gqa"])
def test_corruptions_end_in_a_message_or_a_model(case, cases, tmp_path):
    """Half damage the archive. Half damage the pickle inside an archive whose checksums are right."""
    (original,), outcomes = (cases / case).glob("*.pt"), collections.Counter()
    data, source = original.read_bytes(), zipfile.ZipFile(io.BytesIO(original.read_bytes()))
    for seed in range(48):
        rng, path = random.Random(f"{case} {seed}"), tmp_path / f"{seed}.pt"
        if seed % 2:
            archive(path, damaged(pickle_of(source), rng), source)
        else:
            path.write_bytes(rng.choice([data[:-9000] + damaged(data[-9000:], rng), damaged(data, rng)]))
        try:
            json.dumps(describe(path), allow_nan=False)
            load(path, LoadOptions(tokenizer="none"))
            outcomes["loaded"] += 1
        except KvportError:
            outcomes["refused"] += 1
    assert outcomes["loaded"] and outcomes["refused"]


@pytest.mark.parametrize(
    ("pickled", "reason"),
    [
        (b"]" * 100_000 + b"a" * 99_999, "nested past the limit"),
        (b"})" + b"\x85" * 1_000_000 + b"Ns", "nested past the limit"),  # A key that would overflow the C stack.
        (b"})" + b"2\x86" * 90 + b"Ns", "more than the limit"),  # A key with 2**90 leaves to hash.
        (b"]q\0" + b"0(h\0h\0lq\0" * 90, "more than the limit"),
        (b"]q\0(" + b"(h\0lq\0" * 500 + b"l", "nested past the limit"),  # Each level is first met near the top.
        (b"\x96" + (1 << 40).to_bytes(8, "little"), "damaged"),
    ],
    ids=["lists", "tuples", "doubling key", "doubling lists", "shared chain", "bytearray"],
)
def test_pickle_limits(pickled, reason, tmp_path):
    with pytest.raises(KvportError, match=reason):
        load(archive(tmp_path / "ckpt.pt", b"\x80\x02" + pickled + b"."))


def test_value_that_contains_itself(nanogpt, save, assert_matches):
    nanogpt["config"]["parent"] = nanogpt["config"]
    assert_matches(save(nanogpt))


def test_files_that_inflate(tmp_path, save):
    with pytest.raises(KvportError, match="unpacks past the limit"):
        load(archive(tmp_path / "zeros.pt", bytes(1 << 22), compression=zipfile.ZIP_DEFLATED))
    with pytest.raises(KvportError, match="past the limit for a file of its size"):
        load(save({"w": torch.ones(1).expand(1 << 20, 1 << 20)}))


@pytest.mark.parametrize(
    ("case", "claims"),
    [
        ("nanogpt-char", {"n_layer": 10**9}),
        ("nanogpt-char", {"vocab_size": 10**30}),
        ("nanogpt-char", {"n_embd": 1 << 20}),
        ("reallm-rope-gqa", {"block_size": 10**12}),
        ("reallm-moe", {"n_layer": 4096, "n_experts": 4096}),
    ],
)
def test_absurd_sizes_are_refused(case, claims, cases, save):
    contents = torch.load(cases / case / "ckpt.pt")
    contents["model_args"] |= claims
    with pytest.raises(KvportError, match=r"less than or equal to|far larger than|exceeded maximum"):
        load(save(contents))
