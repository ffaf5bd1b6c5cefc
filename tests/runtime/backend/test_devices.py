"""Choosing devices and providers, with the CPU passing for a GPU. `platforms/` checks the real providers."""

import importlib.metadata
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import kvport
from kvport.backend import binding, nvidia, providers, session
from kvport.backend.providers import placements
from kvport.bulk import cluster
from kvport.format.model_file import open_model_file
from kvport_cli import extras
from parity import assert_close
from state_files import FIXED, HYBRID, write_state_file

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
EXPECTED = np.load(Path(__file__).parents[2] / "data" / "checkpoints" / "nanogpt-char" / "expected.npz")
HAS_CUDA_BUILD = CUDA in onnxruntime.get_available_providers()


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
    monkeypatch.setattr(session, "_operators_on_cpu", lambda _: set())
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


def test_a_provider_that_is_wrong_only_on_long_prompts_is_caught(tmp_path, cuda_stand_in, monkeypatch):
    path, run = write_state_file(tmp_path / "m.onnx", HYBRID), binding.Binding.run
    assert kvport.load(path, device="cuda").device == "cuda:0"

    def wrong_from_32_tokens(self, tokens, *given):
        return run(self, tokens, *given) + (1 if len(tokens[0]) >= 32 else 0)

    monkeypatch.setattr(binding.Binding, "run", wrong_from_32_tokens)
    with pytest.raises(kvport.ModelFileError, match="fails its self-test on cuda:0: a long prompt"):
        kvport.load(path, device="cuda")


@pytest.mark.parametrize(
    ("activations", "advice"),
    [("float32", "m-cuda.onnx --device cuda --precision int4"), ("float16", "--standard-ops")],
)
def test_a_kernel_that_cuda_rejects_names_the_export_that_avoids_it(
    activations, advice, tmp_path, cuda_stand_in, monkeypatch
):
    facts = {"precision": "int4", "operators": ["MatMulNBits"], "activations": activations}
    path = write_state_file(tmp_path / "m.onnx", FIXED, **facts)

    def reject(*_):
        raise RuntimeError("block size 256 is not supported")

    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", reject)
    with pytest.raises(kvport.ModelFileError, match=f"block size 256.*\n.*{advice}"):
        kvport.load(path, device="cuda")


def test_a_card_that_is_too_old_for_a_kernel_is_refused(tmp_path, cuda_stand_in, monkeypatch):
    path = write_state_file(tmp_path / "m.onnx", FIXED, cuda_capability=80)
    monkeypatch.setattr(nvidia, "compute_capability", lambda _: 80)
    assert kvport.load(path).device == "cuda:0"
    monkeypatch.setattr(nvidia, "compute_capability", lambda _: 75)
    with pytest.raises(kvport.DeviceError, match=r"capability 8\.0 or more, and cuda:0 has 7\.5.*--standard-ops"):
        kvport.load(path, device="cuda")
    assert kvport.load(path).device == "cpu"


@pytest.mark.skipif(HAS_CUDA_BUILD, reason="needs the CPU build")
def test_an_unused_nvidia_gpu_gets_one_line(tmp_path, monkeypatch):
    path = write_state_file(tmp_path / "m.onnx", FIXED)
    tool = tmp_path / ("nvidia-smi.exe" if sys.platform == "win32" else "nvidia-smi")
    tool.touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not kvport.load(path).notices  # The tests hide any GPU.
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    (notice,) = kvport.load(path, draft=path).notices
    assert 'NVIDIA GPU: pip uninstall -y onnxruntime && pip install "onnxruntime-gpu' in notice
    assert not kvport.load(path, device="cpu").notices


@pytest.mark.parametrize(
    ("facts", "left_to_cpu", "ending"),
    [
        ({}, {"GroupQueryAttention"}, "kvport export 'by hand' m-cuda.onnx --device cuda"),
        ({"precision": "int4"}, set(), "m-cuda.onnx --device cuda --precision int4"),
        ({"operators": ["MatMul16"]}, set(), "m-cuda.onnx --device cuda"),
        ({"precision": "int8", "activations": "float16"}, {"QMoE"}, "QMoE, so the CPU does that."),
        ({"precision": "int8", "activations": "float16"}, set(), None),
        ({}, set(), None),
    ],
    ids=str,
)
def test_a_file_that_is_slow_on_cuda_names_a_faster_export(facts, left_to_cpu, ending, tmp_path):
    path = write_state_file(tmp_path / "m.onnx", FIXED)
    (cuda,) = placements("cuda", None, {}, [CUDA])
    notice = cuda.speed_notice(open_model_file(path).manifest.model_copy(update=facts), path, left_to_cpu)
    assert notice.endswith(ending) if ending else notice is None
    assert cuda.cache_memory(left_to_cpu) == ("cpu" if "GroupQueryAttention" in left_to_cpu else "cuda", 0)


@pytest.mark.parametrize(("device", "provider"), [("cuda", None), ("auto", "cuda"), ("auto", CUDA)])
def test_cuda_takes_its_card_from_the_options_and_keeps_float32_exact(device, provider):
    (cuda,) = placements(device, provider, {"device_id": "2"}, [CUDA])
    assert (cuda.label, cuda.cache_memory(()), cuda.options["use_tf32"]) == ("cuda:2", ("cuda", 2), "0")
    assert placements(device, provider, {"use_tf32": "1"}, [CUDA])[0].options == {"use_tf32": "1"}
    with pytest.raises(kvport.DeviceError, match="device_id must be a whole number"):
        placements(device, provider, {"device_id": "first"}, [CUDA])


def test_a_plugin_is_registered_or_else_named(tmp_path, monkeypatch):
    path = write_state_file(tmp_path / "m.onnx", FIXED)
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_webgpu", None)
    with pytest.raises(kvport.DeviceError, match='and `pip install "onnxruntime-ep-webgpu"`'):
        kvport.load(path, provider="webgpu")
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_webgpu", SimpleNamespace(get_library_path=lambda: str(path)))
    with pytest.raises(kvport.DeviceError, match="The plugin onnxruntime_ep_webgpu does not load"):
        kvport.load(path, provider="webgpu")
