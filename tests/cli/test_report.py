"""What the report says first."""

import shlex
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import kvport
from kvport_cli import main
from kvport_cli.output.report import summary
from kvport_exporter import export

CASE = Path(__file__).parents[1] / "data" / "checkpoints" / "nanogpt-char"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    contents = torch.load(CASE / "ckpt.pt")
    torch.save(contents, "ckpt.pt")
    torch.save(contents["model"], "bare.pt")
    return lambda command: CliRunner().invoke(main, shlex.split(command))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "reason"), [("ckpt.pt", "model_args"), ("bare.pt --set n_head=2 --family nanogpt", "--family")]
)
def test_an_assumed_architecture_comes_first(source, reason, run):
    Path("chat.jinja").write_text("{{ messages[0].content }}")
    line = run(f"export {source} m.onnx --tokenizer none --chat-template chat.jinja").stdout.splitlines()[1]
    assert reason in line and "architecture is assumed" in line
    assert f"kvport check m.onnx {source.split()[0]} --script" in line
    assert kvport.load("m.onnx").info.chat_template == "{{ messages[0].content }}"


@pytest.mark.slow
def test_which_state_grows(tmp_path):
    class Hybrid(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.rnn = torch.nn.Embedding(32, 32), torch.nn.GRU(32, 256, batch_first=True)
            self.head = torch.nn.Linear(256, 32)

        def forward(self, ids):
            x = self.rnn(self.embed(ids))[0]
            return self.head(torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True))

    report = export(Hybrid(), tmp_path / "model.onnx", context=16)
    lines = [" ".join(line.split()) for line in summary(report).splitlines()]
    assert any("recurrent, fixed at 1.0 KiB (1 tensor, test_report.py:" in line for line in lines)
    assert any("grows by 2.0 KiB per token (2 tensors" in line for line in lines)
    assert f"Proven {report.proven[0]}" in lines and set(report.proven[1:]) <= set(lines)
