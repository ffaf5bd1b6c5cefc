"""`kvport edit`."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import kvport
from kvport_exporter import export
from kvport_exporter.onnx import writer

DATA = Path(__file__).parents[1] / "data"
TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}"


@pytest.fixture
def old(cli):
    return shutil.copyfile(DATA / "formats" / "version-1.onnx", "old.onnx")


def test_it_changes_conventions_and_keeps_the_proof(cli, old):
    Path("chat.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    flags = "--default temperature=0 --default top_k=null --default max_new_tokens=3 --chat-template chat.jinja"
    cli.text("edit", old, "new.onnx", *flags.split(), "--bos-token-id", 4, "--eos-token-id", 5, "--eos-token-id", 6)
    before, after = kvport.load(old), kvport.load("new.onnx")
    assert (after.info.start_ids, after.info.eos_ids, after.info.chat_template) == ([4], [5, 6], TEMPLATE)
    assert "top_k" in before.info.defaults and "top_k" not in after.info.defaults
    assert (after.info.parity, after.info.self_test) == (before.info.parity, before.info.self_test)
    np.testing.assert_array_equal(after.logits([1, 2, 3]), before.logits([1, 2, 3]))
    greedy = before.generate([4], temperature=0, max_new_tokens=3, ignore_eos=True)
    assert after.generate("", ignore_eos=True).token_ids == greedy.token_ids
    assert "passed" in cli.text("check", "new.onnx")
    assert onnxruntime.InferenceSession("new.onnx").get_outputs()[0].name == "logits"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("new.onnx", "Say what to change"),
        ("new.onnx --default temprature=1", "Did you mean temperature"),
        ("new.onnx --default top_p=2", "top_p cannot be 2"),
        ("new.onnx --eos-token-id 99999", "must lie between"),
        ("new.onnx --chat-template broken.jinja", "no working Jinja template"),
        ("new.onnx --chat-template plain.txt", "leaves out the user's message"),
        ("old.onnx --bos-token-id 1", "it is the input"),
        ("plain.txt --bos-token-id 1", "would be lost"),
    ],
)
def test_mistakes_write_nothing(arguments, reason, cli, old):
    Path("broken.jinja").write_text("{% for %}")
    Path("plain.txt").write_text("hello")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert reason in cli.error("edit", old, *arguments.split())
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_damaged_weights_get_no_new_checksum(cli, old):
    data = bytearray(Path(old).read_bytes())
    data[len(data) // 2] ^= 1
    Path(old).write_bytes(data)
    assert "damaged" in cli.error("edit", old, "new.onnx", "--bos-token-id", 1)


@pytest.mark.slow
def test_weights_beside_the_model_come_along(cli, monkeypatch):
    monkeypatch.setattr(writer, "PROTOBUF_LIMIT", 100_000)
    export(DATA / "checkpoints" / "nanogpt-char", "old.onnx")
    for out in ("new.onnx", "else/new.onnx"):
        assert "old.onnx_data" in cli.text("edit", "old.onnx", out, "--bos-token-id", 1)
        assert "passed" in cli.text("check", out)
