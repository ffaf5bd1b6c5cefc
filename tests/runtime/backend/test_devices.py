"""Devices and providers. The tests that need a GPU skip without one."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import kvport
from kvport.backend import binding, providers, session
from kvport.backend.providers import PROVIDERS, placements
from kvport.bulk import cluster
from kvport.cache import open_cache
from kvport.cache.self_test import require_self_test
from kvport_cli import extras
from parity import assert_close
from state_files import FIXED, write_state_file

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
EXPECTED = np.load(Path(__file__).parents[2] / "data" / "checkpoints" / "nanogpt-char" / "expected.npz")
HAS_CUDA_BUILD = CUDA in onnxruntime.get_available_providers()
ATTENTION_TYPES = """
import sys, onnxruntime
onnxruntime.preload_dlls()
for kernel in onnxruntime.capi._pybind_state.get_all_opkernel_def():
    if (kernel.provider, kernel.op_name) == (sys.argv[1], "GroupQueryAttention"):
        print(*kernel.type_constraints["T"])
"""


@pytest.fixture
def cuda_without_libraries(monkeypatch):
    """ONNX Runtime lists the provider, and then quietly makes a CPU session."""
    create = session._create
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(
        session, "_create", lambda file, options, _, bodies: create(file, options, providers.CPU, bodies)
    )


@pytest.fixture
def cuda_stand_in(cuda_without_libraries, monkeypatch):
    """The CPU, passing for CUDA."""
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_providers", lambda _: [CUDA, CPU])
    monkeypatch.setattr(session.Session, "memory", property(lambda _: ("cpu", 0), lambda *_: None), raising=False)


def test_an_onnx_runtime_older_than_the_file_needs_is_refused(tmp_path, cuda_stand_in, monkeypatch):
    path = write_state_file(tmp_path / "m.onnx", FIXED, oldest_runtime={"cpu": "1.26", "cuda": "1.28"})
    monkeypatch.setattr(onnxruntime, "__version__", "1.28.0")
    assert kvport.load(path).device == "cuda:0"
    monkeypatch.setattr(onnxruntime, "__version__", "1.27.1")
    with pytest.raises(kvport.DeviceError, match=r"1\.28 or later on cuda:0.*onnxruntime-gpu.*>=1\.28"):
        kvport.load(path, device="cuda")
    assert "Running on cpu. This file needs ONNX Runtime 1.28" in kvport.load(path).notices[0]
    monkeypatch.setattr(onnxruntime, "__version__", "1.25.0")
    with pytest.raises(kvport.DeviceError, match=r"1\.26 or later on cpu"):
        kvport.load(path)


def test_a_provider_that_computes_wrongly_is_caught_on_loading(tmp_path, cuda_stand_in, monkeypatch):
    path, run = write_state_file(tmp_path / "m.onnx", FIXED), binding.Binding.run
    monkeypatch.setattr(
        binding.Binding, "run", lambda self, *given: run(self, *given) + (self._session.device != "cpu")
    )
    with pytest.raises(kvport.ModelFileError, match="fails its self-test on cuda:0"):
        kvport.load(path, device="cuda")
    model = kvport.load(path)
    assert (model.device, "fails its self-test" in model.notices[0]) == ("cpu", True)


@pytest.mark.parametrize(
    ("placement", "gpus", "expected"),
    [
        ({"device": "auto"}, 2, ({"device": "auto"}, True)),
        ({"device": "auto"}, 0, ({"device": "cpu"}, False)),
        ({"device": "cpu"}, 2, ({"device": "cpu"}, False)),
        ({"device": "cuda:1"}, 2, ({"device": "cuda"}, True)),
        ({"device": "auto", "provider": CUDA}, 2, ({"device": "auto", "provider": CUDA}, True)),
        ({"provider": "openvino"}, 2, ({"provider": "openvino"}, False)),
    ],
)
def test_which_ray_workers_ask_for_a_gpu(cuda_without_libraries, placement, gpus, expected):
    assert cluster.worker_placement(placement, gpus) == expected


def test_installing_an_extra_puts_the_gpu_build_back(monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.32.0" if "gpu" in name else version(name))
    assert extras.install_command("serve") == (
        'pip install ".[serve]" && pip uninstall -y onnxruntime && '
        'pip install --force-reinstall --no-deps "onnxruntime-gpu==1.32.0"'
    )


@pytest.mark.skipif(HAS_CUDA_BUILD, reason="needs the CPU build")
@pytest.mark.parametrize("placement", [{"device": "cuda"}, {"device": "cuda:1"}, {"provider": "cuda"}], ids=str)
def test_cuda_without_its_package_says_what_to_install(placement, exported):
    with pytest.raises(kvport.DeviceError, match=r"pip install .onnxruntime-gpu"):
        kvport.load(exported("nanogpt-char"), **placement)


def test_cuda_never_falls_back_in_silence(exported, cuda_without_libraries):
    path = exported("nanogpt-char")
    with pytest.raises(kvport.DeviceError, match=r"libraries did not load.*onnxruntime-gpu"):
        kvport.load(path, device="cuda")
    model = kvport.load(path)
    assert model.device == "cpu"
    assert "Running on cpu. cuda:0 cannot be used" in model.notices[0]


@pytest.mark.parametrize(
    ("placement", "reason"),
    [
        ({"device": "gpu"}, "Unknown device"),
        ({"provider": "tpu"}, "Unknown provider.*CPUExecutionProvider"),
        ({"provider": "OpenVINO"}, "onnxruntime-openvino"),
        ({"provider": "cpu", "device": "cpu"}, "not both"),
        ({"threads": 0}, "threads"),
    ],
)
def test_bad_placement(placement, reason, exported):
    with pytest.raises(kvport.KvportError, match=reason):
        kvport.load(exported("nanogpt-char"), **placement)


def test_a_provider_by_name_with_options(exported):
    model = kvport.load(exported("nanogpt-char"), provider=CPU, provider_options={"use_arena": "0"})
    assert_close(model.logits(EXPECTED["input_ids"][0]), EXPECTED["logits"][0])


@pytest.mark.parametrize(
    ("options", "stays"),
    [
        ({}, False),
        ({"precision": "int8"}, False),
        ({"device": "cuda"}, True),
        ({"device": "cuda", "precision": "int4"}, True),
        ({"device": "cuda", "precision": "fp32"}, True),
    ],
    ids=str,
)
def test_which_files_keep_attention_on_cuda(options, stays, exported):
    (cuda,) = placements("cuda", None, {}, [CUDA])
    assert cuda.keeps_attention(kvport.load(exported("nanogpt-char", **options), device="cpu").info) == stays


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_the_table_agrees_with_the_kernel_list(name):
    provider = PROVIDERS[name]
    # In a process of its own: the GPU build crashes on this question when CUDA's libraries are missing.
    asked = subprocess.run([sys.executable, "-c", ATTENTION_TYPES, provider.name], capture_output=True, text=True)
    types = asked.stdout.split()
    if asked.returncode if HAS_CUDA_BUILD else name == "cuda":
        pytest.skip("needs onnxruntime-gpu with CUDA's libraries")
    listed = {"float32": "tensor(float)", "float16": "tensor(float16)"}
    assert set(provider.attention_types) == {ours for ours, theirs in listed.items() if theirs in types}


@pytest.mark.skipif(not HAS_CUDA_BUILD, reason="needs onnxruntime-gpu and a GPU")
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_the_cache_stays_on_the_gpu(precision, exported, monkeypatch):
    try:
        gpu = session.Session(exported("nanogpt-char", device="cuda", precision=precision), device="cuda")
    except kvport.DeviceError as error:
        pytest.skip(str(error))
    assert not gpu.notices
    require_self_test(gpu)
    cache, ids = open_cache(gpu), EXPECTED["input_ids"][0].tolist()
    row = cache.add()
    cache.extend([row], [ids[:8]])
    assert {buffer.value.device_name() for buffer in cache._growing.buffers} == {"cuda"}
    monkeypatch.setattr(onnxruntime.OrtValue, "numpy", lambda _: pytest.fail("A step copied the cache to the host."))
    steps = np.concatenate([cache.extend([row], [[token]])[0] for token in ids[8:]])
    assert_close(steps, EXPECTED["logits"][0, 8:], 3e-2)
