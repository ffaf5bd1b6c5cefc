"""The runtime as it is deployed: by itself, outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SECONDS = 300
PACKAGES = {"export": "torch", "serve": "fastapi", "charts": "matplotlib", "ray": "ray"}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HTTP_PROXY": "http://127.0.0.1:9", "HTTPS_PROXY": "http://127.0.0.1:9"}


def environment():
    """Without PYTHONPATH, which could supply a package that the wheel lacks."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True, timeout=SECONDS
    )
    venv.create(folder / "env")
    scripts = folder / "env" / ("Scripts" if os.name == "nt" else "bin")
    pip = [sys.executable, "-m", "pip", "--python", shutil.which("python", path=scripts)]
    subprocess.run(
        [*pip, "install", "-q", "--no-compile", *folder.glob("*.whl")], env=environment(), check=True, timeout=SECONDS
    )
    return scripts


@pytest.fixture
def run(scripts, exported, tmp_path):
    shutil.copy(exported("rdt-gqa"), tmp_path / "model.onnx")
    (tmp_path / "in.jsonl").write_text('{"prompt": "The"}\n', encoding="utf-8")

    def run(program, *arguments):
        command = [shutil.which(program, path=scripts), *map(str, arguments)]
        return subprocess.run(
            command,
            cwd=tmp_path,
            env=environment() | OFFLINE,
            input="Hi\n",
            capture_output=True,
            text=True,
            timeout=SECONDS,
        )

    return run


def test_it_generates_without_the_export_libraries(run):
    for module in ("torch", "transformers", "onnx"):
        assert "No module named" in run("python", "-c", f"import {module}").stderr
    facts = json.loads((ROOT / "tests/data/checkpoints/rdt-gqa/case.json").read_text(encoding="utf-8"))
    result = run("kvport", "run", "model.onnx", "--prompt", facts["prompt"], "--temperature", 0, "--max-new-tokens", 40)
    assert result.stdout.startswith(facts["greedy_text"])


def test_it_runs_as_a_module_and_has_the_hubs_client(run):
    assert "HF_HUB_OFFLINE forbids" in run("python", "-m", "kvport", "run", "owner/model").stderr


def test_the_wheel_has_the_kernels(run):
    result = run("python", "-c", "from kvport import kernels; print(kernels.instruction_set())")
    assert result.stdout.strip() in ("avx512", "avx2", "neon")


@pytest.mark.parametrize(
    "command",
    [
        "export --help",
        "serve --help",
        "check model.onnx",
        "inspect model.onnx",
        "edit model.onnx new.onnx --default top_k=5",
        "analyze model.onnx --prompt The",
        "chat model.onnx --max-new-tokens 3",
        "bench model.onnx --lengths 16 --repeats 1",
        "batch model.onnx in.jsonl out.jsonl --max-new-tokens 3",
    ],
)
def test_command_works(command, run):
    result = run("kvport", *command.split())
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("export ckpt.pt out.onnx", "export"),
        ("dump ckpt.pt out.pkl", "export"),
        ("check model.onnx ckpt.pt", "export"),
        ("inspect in.jsonl", "export"),
        ("serve model.onnx", "serve"),
        ("run model.onnx --prompt The --chart heatmap", "charts"),
        ("batch model.onnx in.jsonl out.jsonl --ray", "ray"),
    ],
)
def test_command_names_its_extra(command, extra, run):
    result = run("kvport", *command.split())
    assert result.returncode == 1
    assert f'".[{extra}]"' in result.stderr
    assert re.search(f'Run: pip install .*"{PACKAGES[extra]}[<>[]', result.stderr)
    assert "Traceback" not in result.stderr


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_it_runs_a_real_model(name, run, exported):
    result = run(
        "kvport", "run", exported(name), "--prompt", "Once upon a time", "--temperature", 0, "--max-new-tokens", 2
    )
    assert result.stdout.startswith("Once upon a time,")
