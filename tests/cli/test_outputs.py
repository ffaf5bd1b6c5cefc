"""What `export` and `dump` may replace."""

import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from kvport_cli import main

CASES = Path(__file__).parents[1] / "data" / "checkpoints"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(CASES / "reallm-quant-affine", tmp_path / "run", copy_function=shutil.copyfile))
    shutil.copyfile("ckpt.pt", "older.pt")
    shutil.copyfile("ckpt.pt", "misnamed.onnx")
    shutil.copyfile(CASES / "rtn-int8/base/model.safetensors", "model.safetensors")
    Path("link.onnx").symlink_to("case.json")


@pytest.mark.parametrize(
    "command",
    [
        "export . ckpt.pt",
        "export ckpt.pt older.pt",
        "export . case.json",
        "export . misnamed.onnx",
        "export . link.onnx",
        "export . new.onnx --quantization-data-file meta.pkl",
        "dump . meta",
        "dump . model.safetensors",
        "dump . expected.npz",
    ],
)
def test_other_files_are_never_replaced(command):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = CliRunner().invoke(main, command.split())
    assert result.exit_code == 1 and "would be lost" in result.stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("name", ["quantization_data.pkl", "new.npz", "new.safetensors"])
def test_an_earlier_dump_is_replaced(name):
    assert [CliRunner().invoke(main, ["dump", ".", name]).exit_code for _ in range(2)] == [0, 0]
