"""export, check, inspect and dump."""

import pickle
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

CASES = Path(__file__).parents[1] / "data" / "checkpoints"
CHARACTERS = CASES / "nanogpt-char"


def test_export_reports_on_stdout_and_shows_progress_on_stderr(cli):
    result = cli.result("export", CHARACTERS / "ckpt.pt", "new folder/modèle.onnx")
    assert "Verifying" in result.stderr
    for fact in (
        f"Wrote {Path('new folder/modèle.onnx')}",
        "kv",
        "2 of 2 attention layers",
        "largest log-probability error",
    ):
        assert fact in result.stdout
    assert re.search(r"perplexity .* of the model's own samples", result.stdout)


def test_export_puts_the_signal_handlers_back(cli):
    previous = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        cli.error("export", "missing.pt", "model.onnx")
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_nan_never_passes_a_check(cli):
    from kvport_exporter.api.compare import Verdict

    assert "must be a number" in cli.error("check", "model.onnx", "ckpt.pt", "--max-kl", "nan")
    assert len(Verdict(np.nan, 1e-4, SimpleNamespace(kl=np.nan), 0.01, 0, 0, None).failures) == 2


def test_flags_reach_the_file(cli):
    flags = [
        "--set",
        "block_size=56",
        "--default",
        "top_k=7",
        "--default",
        "stop=.",
        "--eos-token-id",
        3,
        "--bos-token-id",
        4,
    ]
    report = cli.record("export", CASES / "reallm-rope-gqa", "model.onnx", *flags)
    assert (report["cache"], report["context_length"], report["size_bytes"]) == (
        "kv",
        56,
        Path("model.onnx").stat().st_size,
    )
    record = cli.record("inspect", "model.onnx")
    assert (record["defaults"]["top_k"], record["eos_ids"], record["start_ids"], record["format_version"]) == (
        7,
        [3],
        [4],
        3,
    )
    assert [port["name"] for port in record["inputs"][:4]] == [
        "input_ids",
        "attention_mask",
        "position_ids",
        "past_key_values.0.key",
    ]


def test_check_against_the_source(cli, exported):
    record = cli.record("check", exported("nanogpt-char"), CHARACTERS)
    assert record["passed"]
    assert record["logit_error"] < 1e-4
    assert record["greedy_agreed"] == record["greedy_steps"] > 0
    assert "does not match" in cli.error("check", exported("nanogpt-char"), CASES / "nanogpt-compiled-nobias")


def test_check_a_quantized_file_on_text(cli, exported):
    Path("text.txt").write_bytes(b"\xef\xbb\xbf" + b"3 belsa vel gre a.\r\n" * 5)
    command = ["check", exported("nanogpt-char", precision="int4"), CHARACTERS, "--text", "text.txt"]
    quality = cli.record(*command)["quality"]
    assert quality["tokens"] == 95
    assert f"past {quality['kl'] / 2:g}" in cli.error(*command, "--max-kl", quality["kl"] / 2)


def test_check_alone_finds_a_changed_weight(cli, exported):
    assert "passed" in cli.text("check", exported("nanogpt-char"))
    contents = bytearray(exported("nanogpt-char").read_bytes())
    contents[len(contents) // 2] ^= 1
    Path("model.onnx").write_bytes(contents)
    assert "checksum" in cli.error("check", "model.onnx")


def test_inspect_a_checkpoint_that_cannot_be_exported(cli):
    text = cli.text("inspect", CASES / "reallm-gate")
    for fact in ("reallm", "gate = true", "transformer.wte.weight", "store once"):
        assert fact in text


@pytest.mark.parametrize(
    "command",
    [["dump", "dump"], ["export", "model.onnx", "--quantization-data-file", "dump"]],
    ids=lambda command: command[0],
)
def test_dump_equals_the_originals(command, cli):
    case = CASES / "reallm-quant-affine"
    cli.text(command[0], case, *command[1:])
    found, expected = (pickle.loads(path.read_bytes()) for path in (Path("dump.pkl"), case / "quantization_data.pkl"))
    np.testing.assert_equal(dict(found), dict(expected))


def test_dump_of_a_float_file_says_so(cli, exported):
    assert "nothing to dump" in cli.error("dump", exported("nanogpt-char"), "dump.npz")
    assert not Path("dump.npz").exists()
