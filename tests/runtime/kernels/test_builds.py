"""Other builds of the kernels: under the sanitizers, and none at all."""

import os
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import kvport
from graphs import Around, some_ids
from kvport import kernels
from kvport_exporter import export
from parity import assert_close, logits_of, stock_logits

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The sanitizer is preloaded as on Linux.")
def test_the_kernels_pass_under_the_address_sanitizer(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "gcc")
    monkeypatch.setenv("CFLAGS", "-O1 -fsanitize=address")
    runpy.run_path(str(ROOT / "hatch_build.py"))["compile_kernels"](tmp_path / "checked.so")
    preloaded = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    checked = {
        "KERNELS_UNDER_TEST": str(tmp_path / "checked.so"),
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qxs",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("test_operators.py"),
    ]
    result = subprocess.run(command, env=os.environ | checked, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[:4000]


def test_a_wheel_is_made_without_a_compiler(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"CC": "no-such-compiler"}, check=True)
    (wheel,) = tmp_path.glob("*-none-any.whl")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(kernels.LIBRARY.name)]


class Tied(Around):
    def __init__(self, dtype):
        def attend(m, x, _):
            heads = m.qkv(x)[:, None].chunk(3, -1)
            mixed = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)[:, 0]
            return torch.nn.functional.linear(x + mixed, m.embed.weight)

        super().__init__(attend)
        self.embed, self.qkv = torch.nn.Embedding(1001, 64), torch.nn.Linear(64, 192)
        self.to(dtype).float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_take_16_bits_and_run_with_the_kernels_or_without(dtype, tmp_path, monkeypatch):
    module, path, ids = Tied(dtype), tmp_path / "model.onnx", some_ids(1, 30).numpy() * 50
    report, expected = export(module, path, tokenizer="none", context=32), logits_of(module, ids)
    assert report.size_bytes < 2.15 * report.parameters
    assert {"MatMul16", "Gather16", "CachedAttention"} <= set(kvport.load(path).info.operators)
    assert_close(kvport.load(path).logits(ids[0]), expected[0], 1e-5)
    assert_close(stock_logits(path, ids), expected, 1e-5)
    monkeypatch.setattr(kernels, "_library", lambda: None)
    model = kvport.load(path)
    assert "more slowly without kvport's CPU kernels" in model.notices[0]
    assert_close(model.logits(ids[0]), expected[0], 1e-5)


def test_the_switch_turns_the_kernels_off(monkeypatch):
    assert kernels.instruction_set()
    monkeypatch.setenv(kernels.SWITCH, "off")
    assert kernels.instruction_set() is None


def test_fp16_for_a_cpu_rounds_the_weights_alone(tmp_path):
    module, path, ids = Tied(torch.float32), tmp_path / "model.onnx", some_ids(1, 30).numpy()
    assert export(module, path, tokenizer="none", context=32).size_bytes > 4 * 1001 * 64
    export(module, path, tokenizer="none", context=32, precision="fp16")
    for weight in (module.embed.weight, module.qkv.weight):
        weight.data = weight.half().float()
    assert kvport.load(path).info.activations == "float32"
    assert_close(kvport.load(path).logits(ids[0]), logits_of(module, ids)[0], 1e-5)


@pytest.mark.parametrize("options", [{"standard_ops": True}, {"layout": "folder"}, {"device": "cuda"}], ids=str)
def test_files_for_other_runtimes_call_no_kernel_of_ours(options, tmp_path):
    export(Tied(torch.bfloat16), tmp_path / "out", tokenizer="none", context=32, **options)
    assert not kvport.load(tmp_path / "out", device="cpu").info.calls_own_kernels
