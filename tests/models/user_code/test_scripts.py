"""A user's script is run up to its first forward pass, and loses nothing."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import kvport
from kvport.text.tokenizers import load_tokenizer
from kvport_cli import main
from kvport_common.errors import KvportError
from kvport_models import LoadOptions, load
from parity import assert_close

pytestmark = pytest.mark.usefixtures("own_imports")

IDS = torch.tensor([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
MODEL = """
import argparse, os, shutil, torch
from torch import nn
from torch.nn import functional as F

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=8)
width, block_size = parser.parse_args().width, 12
text = "the tide comes in and the tide goes out " * 3
stoi = {character: i for i, character in enumerate(sorted(set(text)))}
data = torch.tensor([[stoi[character] for character in text]])

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(len(stoi), width), nn.Linear(width, len(stoi))
        self.gain = nn.Parameter(torch.randn(width) * 0.1 + 1)

    def forward(self, ids, targets=None, mask=None, times=1):
        x = self.embed(ids) * self.gain
        logits = times * self.head(x + F.scaled_dot_product_attention(x, x, x, mask, is_causal=mask is None))
        return logits, None if targets is None else F.cross_entropy(logits.mT, targets)

net = Net()
"""
TRAIN = """
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for step in range(3):
    net(data[:, :block_size], data[:, 1 : block_size + 1])[1].backward()
    optimizer.step()
    print("trained a step")
torch.save(net.state_dict(), "net.pt")
"""
LOAD = "net.load_state_dict(torch.load('net.pt'))\n"
SAMPLE = "with torch.no_grad(): net.eval()(data[:, :3])\n"


@pytest.fixture
def trained(monkeypatch):
    """The globals of a run of the training script, which has left net.pt."""
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("train.py").write_text(MODEL + TRAIN)
    names = runpy.run_path("train.py")
    monkeypatch.setattr(sys, "argv", ["kvport", "export"])
    return names


def script(code, model=MODEL):
    Path("script.py").write_text(model + code)
    return "script.py"


def assert_same(loaded, trained, **keywords):
    torch.testing.assert_close(loaded.module(IDS), trained["net"](IDS, **keywords)[0])


def test_a_training_script_builds_the_model_of_a_checkpoint(trained, capfd):
    before = Path("net.pt").read_bytes()
    capfd.readouterr()
    loaded = load("net.pt", LoadOptions(script=script("print('hello')\n" + TRAIN)))
    assert_same(loaded, trained)
    assert loaded.context_length == 12
    assert load_tokenizer(loaded.vocabulary.spec).encode("the tide") == trained["data"][0, :8].tolist()
    assert all(origin in " ".join(loaded.evidence) for origin in ("`block_size`", "`stoi`", "Net", "script.py:"))
    assert (Path("net.pt").read_bytes(), *capfd.readouterr()) == (before, "", "hello\n")


def test_flags_go_before_what_the_script_holds(trained):
    loaded = load("net.pt", LoadOptions(script="train.py", context=7, tokenizer="none"))
    assert (loaded.context_length, loaded.vocabulary.spec) == (7, {"kind": "none"})


def test_arguments_reach_the_script(trained):
    with pytest.raises(KvportError, match=r"should be \[\d+, 4\]"):
        load("net.pt", LoadOptions(script="train.py", script_args=("--width", "4")))


@pytest.mark.parametrize(
    "loading",
    [
        LOAD,
        "net.load_state_dict(torch.load('net.pt'), assign=True); net.to('cuda').cuda()\n",
        "for name, weight in net.named_parameters(): weight.data = torch.load('net.pt')[name]\n",
        "for name, weight in net.named_parameters(): weight.data[:] = torch.load('net.pt')[name]\n",
        LOAD + "net = nn.DataParallel(net)\n",
        "import numpy as np; noise = np.random.randn(8)\n" + LOAD,
        "for name, w in net.named_parameters(): w.data = torch.from_numpy(torch.load('net.pt')[name].numpy())\n",
    ],
)
def test_a_script_that_loads_its_weights(loading, trained):
    assert_same(load(script(loading + SAMPLE)), trained)


@pytest.mark.parametrize(
    ("code", "names"),
    [
        (TRAIN, "gain, embed.weight"),
        *(
            (f"import numpy as np, random\n{LOAD}{drawn}\n", "gain")
            for drawn in (
                "net.gain = nn.Parameter(torch.from_numpy(np.random.randn(8) / 2).float())",
                "net.gain.data = torch.FloatTensor(np.random.default_rng(0).normal(size=8))",
                "net.gain.data.copy_(torch.tensor(np.random.RandomState(0).uniform(size=8).tolist()))",
                "net.gain.data[:] = torch.tensor([random.gauss(0, 1) for _ in range(8)])",
            )
        ),
        (
            "torch.load('net.pt'); net.apply(lambda m: hasattr(m, 'weight') and nn.init.xavier_normal_(m.weight))\n",
            "gain",
        ),
        (
            "net.half().float().load_state_dict({'embed.weight': torch.load('net.pt')['embed.weight']}, False)\n",
            "gain, h",
        ),
        (LOAD + "net.embed = nn.Embedding(len(stoi), width, padding_idx=0)\n", "embed.weight"),
        (LOAD + "net.embed = nn.Embedding(len(stoi), width); net.embed.weight.data[0] = 0\n", "embed.weight"),
    ],
)
def test_weights_that_were_never_loaded_are_refused(code, names, trained):
    with pytest.raises(KvportError, match=f"(?s)initial values: {names}") as refusal:
        load(script(code + SAMPLE))
    assert (refusal.value.remedy.source, refusal.value.remedy.options) == ("CHECKPOINT", {"script": "script.py"})


def test_importing_a_script_for_its_class_trains_nothing(trained, capfd):
    before = Path("net.pt").read_bytes()
    capfd.readouterr()
    loaded = load("net.pt", LoadOptions(model="train.py:Net"))
    assert_same(loaded, trained)
    assert (Path("net.pt").read_bytes(), loaded.context_length, *capfd.readouterr()) == (before, 12, "", "")


def test_the_first_call_shows_the_arguments(trained):
    code = "band = torch.ones(12, 12).tril().triu(-2).bool()\nnet(data[:, :12], mask=band, times=3)"
    loaded = load("net.pt", LoadOptions(script=script(code)))
    assert_same(loaded, trained, mask=torch.ones(5, 5).tril().triu(-2).bool(), times=3)


def test_an_argument_that_cannot_be_made_for_other_ids_is_refused(trained):
    code = "net(data[:, :12], times=torch.rand(1, 12, 1))"
    with pytest.raises(KvportError, match="other logits without the times"):
        load("net.pt", LoadOptions(script=script(code)))


@pytest.mark.parametrize(
    ("held", "text", "ids"),
    [
        ("itos = list('abcdefghijklmn')", "bad", [1, 0, 3]),
        (
            "encode = (lambda table: lambda s: table)({c: 13 - i for i, c in enumerate('abcdefghijklmn')})",
            "ab",
            [13, 12],
        ),
        ("corpus = argparse.Namespace(word2idx={f'w{i}': i for i in range(14)})", "w3 w12", [3, 12]),
        (
            "import tokenizers as t; t = t.Tokenizer(t.models.BPE({chr(65 + i): i for i in range(14)}, []))",
            "CAB",
            [2, 0, 1],
        ),
    ],
    ids=["list", "closure", "words", "tokenizers"],
)
def test_tokenizers_that_a_script_holds(held, text, ids, trained):
    loaded = load("net.pt", LoadOptions(script=script(f"del stoi\n{held}\n{SAMPLE}")))
    assert load_tokenizer(loaded.vocabulary.spec).encode(text) == ids


def test_an_encoding_inside_an_object_of_the_scripts():
    code = """
import tiktoken
ranks = {bytes([i]): i for i in range(256)} | {b"ab": 256}
wrapper = argparse.Namespace(model=tiktoken.Encoding("own", pat_str=".+", special_tokens={}, mergeable_ranks=ranks))
stoi = range(260)
Net()(data[:, :3])
"""
    loaded = load(script(code), LoadOptions(allow_missing=("*",)))
    assert load_tokenizer(loaded.vocabulary.spec).encode("cab") == [99, 256]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("open('input.txt')", r"(?s)script.py\", line \d+.*FileNotFoundError.*input.txt"),
        ("raise SystemExit('no data')", r"exited \(no data\) with no forward pass"),
        ("", "ended with no forward pass"),
        ("net.gain.sum().backward(); open('trained', 'w')", "began to train"),
        ("def", "SyntaxError"),
    ],
)
def test_a_script_that_never_gets_there(code, reason):
    with pytest.raises(KvportError, match=reason):
        load(script(code))
    assert not Path("trained").exists()


@pytest.mark.slow
def test_export_and_check_by_command(trained):
    def run(*words):
        return CliRunner().invoke(main, words)

    done = run("export", "net.pt", "net.onnx", "--script", "train.py", "--threads", "1", "--", "--width=8")
    assert done.exit_code == 0, done.stderr
    expected = trained["net"](trained["data"][:, :8])[0][0].detach().numpy()
    model = kvport.load("net.onnx")
    assert_close(model.logits(model.tokenizer.encode("the tide")), expected)
    assert run("check", "net.onnx", script(LOAD + SAMPLE), "--", "--width=8").exit_code == 0
    assert run("check", "net.onnx", script(LOAD + "net.gain.data *= 2\n" + SAMPLE)).exit_code == 1
    assert "unexpected extra" in run("export", "net.pt", "a.pt", "b.pt").stderr


def test_a_script_that_catches_everything_is_stopped(trained, capfd):
    code = """
for attempt in range(1000):
    try:
        for step in range(1000):
            try:
                net(data[:, :5], data[:, 1:6])[1].backward()
            except:
                continue
    except:
        pass
print("went on")
"""
    assert_same(load("net.pt", LoadOptions(script=script(code))), trained)
    assert "went on" not in capfd.readouterr().err


def test_a_script_that_waits_after_its_forward_pass_is_stopped(trained, monkeypatch):
    monkeypatch.setattr("kvport_models.user_code.from_script.execution._SECONDS_TO_THE_LOSS", 0.1)
    assert_same(load("net.pt", LoadOptions(script=script(SAMPLE + "import time; time.sleep(600)"))), trained)


def test_a_loop_that_hands_its_outputs_back_is_stopped_at_its_second_pass(trained, capfd):
    code = """
class Carries(Net):
    def forward(self, ids, state=None):
        return super().forward(ids)[0], self.embed(ids)
net, state = Carries(), None
for step in range(3):
    state = net(data[:, :3], state)[1]
    print("step", step)
"""
    loaded = load("net.pt", LoadOptions(script=script("del block_size" + code)))
    assert_same(loaded, trained)
    assert "step 1" not in capfd.readouterr().err
    assert loaded.context_length == 1024  # Its three tokens are a prompt, and no length that it trains on.


def test_a_forward_pass_inside_the_optimizers_step(trained):
    """As Lightning runs it."""
    code = "torch.optim.SGD(net.parameters()).step(lambda: net(data[:, :5], data[:, 1:6])[1].backward())"
    assert_same(load("net.pt", LoadOptions(script=script(code))), trained)


def test_a_batch_as_one_dict(trained):
    code = """
class Packed(Net):
    def forward(self, batch):
        return {"loss": super().forward(batch["tokens"], batch["labels"])[1]}

Packed()({"labels": data[:, 1:6], "tokens": data[:, :5]})
"""
    assert_same(load("net.pt", LoadOptions(script=script(code))), trained)


@pytest.mark.parametrize(
    "check",
    [
        "assert torch.cuda.is_available()",
        "if not torch.cuda.is_available():\n    print('no GPU')\n    raise SystemExit(1)",
        "from torch.cuda import is_available\nif not is_available(): raise RuntimeError\nassert is_available()",
    ],
)
def test_a_script_that_insists_on_a_gpu(check, trained, monkeypatch):
    """Only the check is answered with yes: a later choice between two paths takes the CPU's."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    code = f"{check}\nnet.cuda()(data[:, :3].cuda(), times=2 if torch.cuda.is_available() else 1)"
    assert_same(load("net.pt", LoadOptions(script=script(code))), trained)


@pytest.mark.parametrize("call", ["net", "net.forward"])
def test_a_script_that_passes_one_hot_vectors(call, trained):
    code = f"""
nn.Linear(4, 4)(torch.eye(4))
class OneHot(Net):
    def forward(self, vectors):
        x = self.first(vectors) * self.gain
        return self.head(x + F.scaled_dot_product_attention(x, x, x, is_causal=True))
net = OneHot()
net.first = nn.Linear(len(stoi), width, bias=False)
net.load_state_dict(torch.load("net.pt") | {{"first.weight": torch.load("net.pt")["embed.weight"].T}})
{call}(F.one_hot(data[:, :5], len(stoi)).float()).softmax(-1)
"""
    assert_same(load(script(code)), trained)


def test_a_state_of_any_name_that_the_model_makes(trained):
    code = """
class Remembers(Net):
    def initial_state(self, batch_size):
        return torch.full((batch_size, 1, 1), 2.0)
    def forward(self, ids, slots):
        return super().forward(ids)[0] * slots
net = Remembers()
net(data[:, :6].view(2, 3), net.initial_state(2))
"""
    assert_same(load("net.pt", LoadOptions(script=script(code))), trained, times=2)


def test_a_stored_table_of_symbols_comes_before_another_of_the_scripts(trained):
    symbols = tuple(reversed(trained["stoi"]))
    torch.save({"model": trained["net"].state_dict(), "tokens": symbols}, "net.pt")
    loaded = load("net.pt", LoadOptions(script=script(SAMPLE)))
    assert load_tokenizer(loaded.vocabulary.spec).encode("tide") == [symbols.index(one) for one in "tide"]


@pytest.mark.parametrize(("rows", "start"), [([[0, 3, 4], [0, 5, 6]], [0]), ([[0, 3, 4], [2, 5, 6]], [])])
def test_a_table_of_words_gets_the_start_token_that_every_sequence_has(rows, start, trained):
    code = (
        f"word2idx = {{'<s>': 0}} | {{f'w{{i}}': i for i in range(1, len(stoi))}}; del stoi; net(torch.tensor({rows}))"
    )
    loaded = load("net.pt", LoadOptions(script=script(code)))
    assert load_tokenizer(loaded.vocabulary.spec).encode("w3 w1") == [*start, 3, 1]
