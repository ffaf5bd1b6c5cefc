"""No command's output replaces a model, a checkpoint or one of its inputs."""

import os
import shutil
from pathlib import Path

import pytest

CHECKPOINT = Path(__file__).parents[1] / "data" / "checkpoints" / "nanogpt-char" / "ckpt.pt"


@pytest.mark.parametrize(
    "command",
    [
        "run m.onnx --prompt 3 --output m.onnx",
        "run m.onnx --prompt 3 --output hard-link",
        "run m.onnx --prompt 3 --output ckpt.pt",
        "run m.onnx --prompt-file in.json --output in.json",
        "run m.onnx --start FILE:in.json --output in.json",
        "run m.onnx --prompt 3 --json-schema in.json --output in.json",
        "run m.onnx --prompt 3 --grammar in.json --output in.json",
        "run . --prompt 3 --output config.json",
        "batch m.onnx in.jsonl --overwrite ckpt.pt",
        "batch m.onnx in.jsonl --json-schema in.json --overwrite in.json",
    ],
)
def test_the_output_is_refused(cli, exported, command):
    os.link(shutil.copyfile(exported("nanogpt-char"), "m.onnx"), "hard-link")
    shutil.copyfile(CHECKPOINT, "ckpt.pt")
    for name in ("in.json", "in.jsonl", "config.json"):
        Path(name).write_text('{"prompt": "3"}', encoding="utf-8")
    before = (victim := Path(command.split()[-1])).read_bytes()
    assert "Cannot write" in cli.error(*command.split())
    assert victim.read_bytes() == before


def test_an_earlier_output_is_replaced(cli, toy):
    toy()
    for word in ("one", "two"):
        cli.text("run", "m", "--prompt", "a", "--choices", word, "--output", "out.txt")
    assert Path("out.txt").read_text(encoding="utf-8") == "two\n"
