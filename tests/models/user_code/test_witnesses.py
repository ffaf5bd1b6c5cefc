"""Each choice about a user's model rests on their checkpoint or their script, or the export is refused."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kvport_common.errors import KvportError
from kvport_models import LoadOptions, load

pytestmark = pytest.mark.usefixtures("own_imports")

IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2], [6, 5, 3, 5, 8, 9, 7]])
MODEL = """
import argparse, torch
from torch import nn
from torch.nn import functional as F

text = "the tide comes in and the tide goes out and the moon tends the tide " * 9
stoi = {character: i for i, character in enumerate(sorted(set(text)))}
data = torch.tensor([stoi[character] for character in text])[: 16 * 25].view(16, 25)
x, y, size = data[:, :-1], data[:, 1:], len(stoi)

class Net(nn.Module):
    def __init__(self, num_heads=4, width=32, gain=1.0):
        super().__init__()
        self.embed, self.place = nn.Embedding(size, width), nn.Embedding(24, width)
        self.qkv, self.head = nn.Linear(width, 3 * width), nn.Linear(width, size)
        self.split, self.gain = (3, num_heads, -1), gain

    def heads(self, ids, places):
        inputs = self.embed(ids) * self.gain + self.place(places)
        return inputs, self.qkv(inputs).unflatten(-1, self.split).permute(2, 0, 3, 1, 4)

    def hidden(self, ids):
        inputs, heads = self.heads(ids, torch.arange(ids.shape[1]))
        return inputs + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)

    def forward(self, ids):
        return self.head(self.hidden(ids))
"""
TRAIN = """
parser = argparse.ArgumentParser()
parser.add_argument("--heads", type=int, default=4)
parser.add_argument("--model-width", dest="width", type=int, default=32)
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--gain", type=float, default=1.0)
args = parser.parse_args()
net = Net(args.heads, args.width, args.gain)
"""
STEP = "F.cross_entropy(net(x).view(16 * 24, -1), y.flatten()).backward()\n"


@pytest.fixture(scope="module")
def trained():
    """A Net of two heads, and its last loss."""
    names = {}
    exec(MODEL, names)
    torch.manual_seed(0)
    net = names["Net"](2)
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    with torch.enable_grad():
        for _ in range(80):
            optimizer.zero_grad()
            (loss := F.cross_entropy(net(names["x"]).mT, names["y"])).backward()
            optimizer.step()
    return net.eval().requires_grad_(False), loss.item()


@pytest.fixture
def net(trained):
    return trained[0]


@pytest.fixture
def loading(net):
    """Save the weights beside `stored`, write the code, and load by the script, or by the class that `model` names."""

    def loading(code, *args, stored=None, model=None, **options):
        torch.save({"model": net.state_dict(), **(stored or {})}, "ckpt.pt")
        name = f"code{len(list(Path().glob('*.py')))}.py"
        Path(name).write_text(MODEL + code)
        way = {"model": f"{name}:{model}"} if model else {"script": name, "script_args": args}
        return load("ckpt.pt", LoadOptions(**way, **options))

    return loading


def assert_gives(loaded, expected):
    torch.testing.assert_close(loaded.module(IDS).log_softmax(-1), expected.log_softmax(-1), atol=1e-4, rtol=1e-4)


# Settings.


@pytest.mark.parametrize(
    "stored", [{"args": {"heads": 2}}, {"config": {"model": {"n_head": 2}}}, {"num_attention_heads": 2}]
)
def test_a_flag_that_was_left_out_is_named(stored, loading, net):
    with pytest.raises(KvportError, match="=2, where the code has heads=4") as refusal:
        loading(TRAIN + "net(x)", stored=stored)
    flags = refusal.value.remedy.options["script_args"]
    loaded = loading(TRAIN + STEP, *flags, stored=stored)
    assert_gives(loaded, net(IDS))
    assert flags == ("--heads=2",) and any("checkpoint stores" in line for line in loaded.evidence)


def test_every_settings_file_of_a_run_is_evidence(net):
    Path("run/step-80").mkdir(parents=True)
    torch.save(net.state_dict(), "run/step-80/model.pt")
    Path("run/step-80/config.json").write_text(json.dumps({"lr": 0.02}))
    Path("run/args.json").write_text(json.dumps({"heads": 2}))
    Path("train.py").write_text(MODEL + TRAIN + "net(x)")
    with pytest.raises(KvportError, match="heads=2, where the code has heads=4"):
        load("run", LoadOptions(script="train.py"))


def test_an_infinite_loss_is_not_the_stored_one(loading, trained):
    code = """
class Banning(Net):
    def forward(self, ids):
        return super().forward(ids).index_fill(-1, torch.tensor([stoi["t"]]), -torch.inf)
net = Banning(2)
"""
    with pytest.raises(KvportError, match="not the model that was trained: its loss is inf"):
        loading(code + STEP, stored={"val_loss": trained[1]})


def test_a_table_on_the_meta_device_does_not_pass_for_an_empty_cache(loading):
    code = """
def build():
    net = Net(2)
    net.register_buffer("cos_cached", torch.ones(24, 16, device="meta"))
    return net
"""
    with pytest.raises(KvportError, match="Missing: cos_cached"):
        loading(code, model="build")


def test_a_base_model_is_for_an_adapter_and_is_never_ignored(loading, net):
    with pytest.raises(KvportError, match="--base-model does not apply"):
        loading("", model="Net", stored={"num_heads": 2}, base_model="ckpt.pt")
    down, up = torch.randn(2, 32), torch.randn(net.head.out_features, 2)
    torch.save({"model": {"head.lora_A": down, "head.lora_B": up}, "lora_alpha": 2}, "lora.pt")
    loaded = load("lora.pt", LoadOptions(model="code0.py:Net", base_model="ckpt.pt"))
    assert_gives(loaded, net(IDS) + net.hidden(IDS) @ (up @ down).T)


def test_settings_of_the_training_are_no_obstacle(loading, net):
    stored = {"heads": 2, "gain": 1.0, "lr": 3e-4, "batch_size": 8, "out_dir": "runs/1", "dropout": 0.1, "max_iters": 5}
    code = TRAIN + "batch_size, out_dir, dropout, max_iters = 16, 'out', 0.0, 9000\nnet(x)"
    assert_gives(loading(code, "--heads=2", stored={"args": stored, "step": 80}), net(IDS))


@pytest.mark.parametrize("stored", [{"args": {"width": 32}}, {}])
def test_a_shape_that_does_not_fit_names_the_scripts_flag(stored, loading):
    with pytest.raises(KvportError, match=r"(?s)should be.*has width=32.*--model-width=32 after --"):
        loading(TRAIN.replace("default=32", "default=16") + STEP, stored=stored)


def test_a_script_that_loads_the_weights_and_not_the_settings(net):
    torch.save({"model": net.state_dict(), "args": {"heads": 2}}, "ckpt.pt")
    Path("sample.py").write_text(MODEL + TRAIN + "net.load_state_dict(torch.load('ckpt.pt')['model']); net(x)")
    with pytest.raises(KvportError, match="--heads=2"):
        load("sample.py")
    load("sample.py", LoadOptions(ignore_setting=("*heads", "gain")))


def test_a_module_that_was_pickled_whole_stores_its_layers_settings():
    torch.save(nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 8), nn.Linear(8, 9)), "whole.pt")
    code = "nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, args.heads, 8), nn.Linear(8, 9))(x % 9)"
    Path("train.py").write_text(MODEL + TRAIN + code)
    with pytest.raises(KvportError, match=r"has num_heads=2, .* --heads=2"):
        load("whole.pt", LoadOptions(script="train.py"))


def test_settings_in_a_file_beside_the_weights(loading, net):
    Path("config.json").write_text(json.dumps({"n_head": 2}))
    assert_gives(loading("", model="Net"), net(IDS))
    with pytest.raises(KvportError, match="n_head=2"):
        loading(TRAIN + "net(x)")


@pytest.mark.parametrize(
    "code",
    [
        "Model = Net",
        "def Model(config): return Net(getattr(config, 'num_heads', 4))",
        "class Config:\n nhead = 4\ndef Model(config: Config): return Net(config.nhead)",
    ],
)
def test_a_class_gets_a_setting_that_is_stored_under_another_name(code, loading, net):
    assert_gives(loading(code, model="Model", stored={"args": {"n_head": 2}}), net(IDS))


def test_a_class_that_keeps_its_default(loading):
    with pytest.raises(KvportError, match="n_head=2, where the code has num_heads=4"):
        loading("def Model(): return Net()", model="Model", stored={"args": {"n_head": 2}})


def test_a_setting_of_the_model_that_the_code_lacks(loading):
    with pytest.raises(KvportError, match="logit_softcap, and this code has none such"):
        loading("", model="Net", stored={"model_args": {"n_head": 2, "logit_softcap": 30.0}})


@pytest.mark.parametrize("stored", [{"net_setup": {"n_head": 2}}, {"meta": {"run": 3, "arch": {"n_head": 2}}}])
def test_settings_under_a_key_of_any_name(stored, loading, net):
    assert_gives(loading("", model="Net", stored=stored), net(IDS))
    with pytest.raises(KvportError, match="n_head=2"):
        loading(TRAIN + "net(x)", stored=stored)


def test_a_head_count_that_the_class_has_under_an_unusual_name(loading, net):
    code = """
class Model(nn.Module):
    def __init__(self, h=4, n_layer=1):
        nn.Module.__init__(self)
        inner = Net(h)
        self._modules, self.split, self.gain = inner._modules, inner.split, 1
    heads, hidden, forward = Net.heads, Net.hidden, Net.forward
"""
    stored = {"config": {"n_head": 2, "n_layer": 2}}
    with pytest.raises(KvportError, match="n_head, and this code has none such"):
        loading(code, model="Model", stored=stored)
    assert_gives(loading(code, model="Model", stored=stored, overrides={"h": 2}), net(IDS))


@pytest.mark.parametrize(
    ("stored", "name", "default", "right"),
    [({"no_rope": True}, "use_rotary", True, False), ({"pos": "learned"}, "positional_encoding", "rope", "learned")],
)
def test_a_switch_that_the_trainer_passed_on_under_another_name(stored, name, default, right, loading):
    code = f"class Model(Net):\n def __init__(self, {name}={default!r}): super().__init__(2)"
    with pytest.raises(KvportError, match=f"where the code has {name}={default!r}") as refusal:
        loading(code, model="Model", stored={"args": stored})
    assert refusal.value.remedy.options == {"overrides": {name: "VALUE"}}
    loading(code, model="Model", stored={"args": stored}, overrides={name: right})


def test_a_word_that_is_stored_beside_the_weights(loading, net):
    code = "def Model(scaling='double'): return Net(2, gain={'plain': 1, 'double': 2}[scaling])"
    assert_gives(loading(code, model="Model", stored={"scaling": "plain"}), net(IDS))


def test_a_global_that_the_forward_pass_of_a_class_reads(loading):
    code = "SHARPNESS = 2\nclass Model(Net):\n def forward(self, ids): return super().forward(ids) * SHARPNESS"
    with pytest.raises(KvportError, match="sharpness=1, where the code has SHARPNESS=2"):
        loading(code, model="Model", stored={"config": {"n_head": 2, "sharpness": 1}})


# Losses.


@pytest.mark.parametrize("name", ["best_val_loss", "loss"])
def test_the_stored_loss_is_measured_again(name, loading, trained):
    stored = {name: trained[1]}
    with pytest.raises(KvportError, match=f"its loss is .* first batch, and the checkpoint's {name}"):
        loading(TRAIN + STEP, "--heads=2", "--gain=0.1", stored=stored)
    assert any(name in line for line in loading(TRAIN + STEP, "--heads=2", stored=stored).evidence)


def test_last_weights_that_have_overfitted_since_the_best_loss(loading):
    names, folder = {}, Path("data/tide")
    exec(MODEL, names)
    folder.mkdir(parents=True)
    names["data"][0].flip(0).numpy().astype("uint16").tofile(folder / "val.bin")
    stored = {"config": {"n_head": 2, "dataset": "tide"}, "best_val_loss": 1.0}
    with pytest.raises(KvportError, match="not the model that was trained"):
        loading("", model="Net", stored=stored, context=24)
    names["data"][0].numpy().astype("uint16").tofile(folder / "train.bin")
    assert any("overfitted" in line for line in loading("", model="Net", stored=stored, context=24).evidence)


def test_a_stored_loss_that_counts_the_padding(loading):
    code = """
class Model(Net):
    def forward(self, ids):
        return (ids == 0)[..., None] * 20 * torch.eye(size)[0] + 0 * super().forward(ids)
data = F.pad(data[:, :7] + (data[:, :7] == 0), (0, 18)); x, y, net = data[:, :-1], data[:, 1:], Model(2)
"""
    evidence = loading(code + STEP, stored={"val_loss": 0.75}).evidence
    assert any("with its padding" in line for line in evidence)


@pytest.mark.parametrize(
    ("flag", "kind", "gain", "right"),
    [
        ("scaling", "default='none'", "1 if scaling == 'full' else 0.1", "full"),
        ("scaling", "default='none'", "GAINS[scaling]", "full"),
        ("reach", "type=int", "1 if reach == 8 else 0.1", "8"),
        ("reach", "type=int, default=0", "1 if reach == 8 else 0.1", "8"),
        ("top_k", "type=int, default=4", "1 if top_k == 8 else 0.1", "8"),
    ],
)
def test_the_batch_tells_a_flag_of_any_kind(flag, kind, gain, right, loading, net):
    code = f"""
GAINS = dict(none=0.1, full=1)
class Model(Net):
    def __init__(self, {flag}): super().__init__(2, gain={gain})
parser = argparse.ArgumentParser()
parser.add_argument("--{flag}", {kind})
net = Model(parser.parse_args().{flag})
"""
    with pytest.raises(KvportError, match=f"--{flag}={right} after --"):
        loading(code + STEP)
    assert_gives(loading(code + STEP, f"--{flag}={right}"), net(IDS))


REPEATS = {
    "in a loop": ("num_blocks", "numblocks", "self.count = num_blocks", "range(self.count)"),
    "in a list": ("inner_layers", "inlayers", "self.all = nn.ModuleList([self.qkv] * inner_layers)", "self.all"),
}


@pytest.mark.parametrize("kind", REPEATS)
def test_the_batch_tells_how_often_a_shared_layer_runs(kind, loading, net):
    name, flag, built, loop = REPEATS[kind]
    code = f"""
class Model(Net):
    def __init__(self, {name}):
        super().__init__(2)
        {built}
    def hidden(self, ids):
        x = self.heads(ids, torch.arange(ids.shape[1]))[0]
        for _ in {loop}:
            heads = self.qkv(x).unflatten(-1, self.split).permute(2, 0, 3, 1, 4)
            x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return x
parser = argparse.ArgumentParser()
parser.add_argument("--{flag}", type=int, default=2)
net = Model(parser.parse_args().{flag})
"""
    with pytest.raises(KvportError, match=f"--{flag}=1"):
        loading(code + STEP)
    assert_gives(loading(code + STEP, f"--{flag}=1"), net(IDS))


def test_a_default_that_the_batch_speaks_against_a_little_must_be_given(loading, net):
    code = """
class Model(Net):
    def __init__(self, softness):
        super().__init__(2)
        self.softness = softness
    def forward(self, ids):
        return super().forward(ids) / (1 + self.softness)
parser = argparse.ArgumentParser()
parser.add_argument("--softness", type=float, default=1.0)
net = Model(parser.parse_args().softness)
"""
    with pytest.raises(KvportError, match=r"Left at the script's default: --softness"):
        loading(code + STEP)
    assert_gives(loading(code + STEP, "--softness=1"), net(IDS) / 2)


def test_targets_that_are_flat_in_another_order_than_the_ids(loading):
    with pytest.raises(KvportError, match="with num_heads=2"):
        loading(TRAIN + "F.cross_entropy(net(x).transpose(0, 1).flatten(0, 1), y.T.flatten()).backward()")


def test_a_warm_up_on_random_ids_says_nothing_of_the_loss(loading, trained):
    code = "data = torch.randint(size, (16, 25)); x, y = data[:, :-1], data[:, 1:]\n" + TRAIN + STEP
    assert_gives(loading(code, "--heads=2", "--gain=1", stored={"val_loss": trained[1]}), trained[0](IDS))


def test_the_scripts_batch_tells_a_setting_that_nothing_stores(loading, net):
    with pytest.raises(KvportError, match="with num_heads=2") as refusal:
        loading(TRAIN + STEP)
    assert refusal.value.remedy.options == {"script_args": ("--heads=2",)}
    assert_gives(loading(TRAIN + STEP, "--heads=2"), net(IDS))


def test_a_head_count_that_is_a_global_of_the_script(loading):
    code = "n_head = 4\nclass Model(Net):\n def __init__(self): super().__init__(n_head)\nnet = Model()\n"
    with pytest.raises(KvportError, match="with n_head=2"):
        loading(code + STEP)


def test_a_flag_that_nothing_stores_and_no_batch_tests_must_be_given(loading, net):
    code = TRAIN + "(net(x[:1, :3])[:, -1] / 0.5).softmax(-1).multinomial(1)"
    with pytest.raises(KvportError, match=r"--heads \(4\), --gain \(1.0\)\. That changes") as refusal:
        loading(code)
    assert refusal.value.remedy.options == {"script_args": ("--heads", "VALUE", "--gain", "VALUE")}
    assert_gives(loading(code, "--heads", "2", "--gain=1.0"), net(IDS))


# Outputs.

TWO = """
class Model(Net):
    def forward(self, ids):
        return self.head(self.embed(ids)), super().forward(ids)
"""
HIDDEN = "class Model(Net):\n forward = Net.hidden\n"


@pytest.mark.parametrize(
    "use",
    [
        "F.cross_entropy(Model(2)(x)[1].mT, y).backward()",
        "a, b = Model(2)(x); F.cross_entropy(a[:, :-1].mT, y[:, 1:]) + nn.CrossEntropyLoss()(b.mT, y)",
        "scores = Model(2).eval()(x[:1])[1][:, -1] / 0.7; scores[scores < 0] = -9; scores.softmax(-1).multinomial(1)",
        "scores = Model(2)(x)[1]; (scores - scores.max(-1, keepdim=True).values).exp().sum().backward()",
        "F.nll_loss((Model(2)(x)[1].softmax(-1) + 1e-9).log().mT, y).backward()",
        "scores = Model(2)(x)[1]; print(scores.abs().max()); scores.log_softmax(-1).mean().backward()",
        "scores = Model(2)(x)[1][:, -1]; (-(-torch.rand_like(scores).log()).log() + scores).argmax(-1)",
        "F.cross_entropy(Model(2)(x)[1].swapaxes(1, 2), y)",
        "F.cross_entropy(*(nn.utils.rnn.pack_padded_sequence(t, [9] * 16, True).data for t in (Model(2)(x)[1], y)))",
        "F.cross_entropy(Model(2)(x)[1].masked_fill(y[..., None] == 0, 0).mT, y)",
        "F.cross_entropy((Model(2)(x)[1] * (y[..., None] > 0)).mT, y)",
        "F.kl_div((Model(2)(x)[1] / 2).log_softmax(-1), torch.ones(size) / size, reduction='sum').backward()",
    ],
    ids="loss two sampler written-out log-softmax statistic Gumbel swapped packed filled masked distilled".split(),
)
def test_of_two_outputs_the_one_that_the_script_uses(use, loading, net):
    assert_gives(loading(TWO + use), net(IDS))


def test_of_a_large_batch_only_a_corner_is_run(loading, trained, monkeypatch, capfd):
    monkeypatch.setattr("kvport_models.user_code.from_script.output_tracking._MOST_WORK", 0)
    code = "logits = Model(2)(x)[1]; print(len(logits), 'rows'); F.cross_entropy(logits.view(384, size), y.flatten())"
    loaded = loading(TWO + code, stored={"val_loss": trained[1]})
    assert_gives(loaded, trained[0](IDS))
    assert "2 rows" in capfd.readouterr().err and any("val_loss" in line for line in loaded.evidence)


def test_of_two_outputs_the_one_that_the_flag_names(loading, net):
    with pytest.raises(KvportError, match=r"several tensors that could be the logits.*--logits KEY"):
        loading(TWO, model="Model")
    assert_gives(loading(TWO, model="Model", overrides={"num_heads": 2}, logits="1"), net(IDS))
    with pytest.raises(KvportError, match="--logits 2"):
        loading(TWO, model="Model", logits="2")


@pytest.mark.parametrize("taken", ["F.cross_entropy(logits.mT, y)", "(logits[:, -1] / 0.5).softmax(-1)"])
def test_what_the_script_does_on_the_way_to_the_logits(taken, loading, net):
    code = "net = Model(2).eval(); logits = 3 * torch.tanh((net(x) @ net.head.weight.T + net.head.bias) / 3)\n"
    assert_gives(loading(HIDDEN + code + taken), 3 * torch.tanh(net(IDS) / 3))


def test_a_head_that_the_model_does_not_hold(loading):
    with pytest.raises(KvportError, match="linear with a tensor that the model does not hold"):
        loading(HIDDEN + "F.cross_entropy(nn.Linear(32, size)(Model(2)(x)).mT, y)")


def test_a_head_is_not_applied_to_what_some_weights_do_not_reach(loading, net):
    code = "class Model(Net):\n def forward(self, ids): return self.hidden(ids).sum(), self.embed(ids)"
    with pytest.raises(KvportError, match=r"no part in it: place\.weight, qkv\.weight"):
        loading(code, model="Model")
    loaded = loading(code, model="Model", ignore_key=("place.*", "qkv.*"), context=8)
    assert_gives(loaded, net.head(net.embed(IDS)))


def test_probabilities_are_not_taken_for_logits(loading, net):
    code = "class Model(Net):\n def forward(self, ids): return super().forward(ids).softmax(-1)"
    assert_gives(loading(code, model="Model", overrides={"num_heads": 2}), net(IDS))


def test_a_second_sequence_that_is_no_target(loading):
    code = "class Model(Net):\n def forward(self, src, tgt): return self.head(self.hidden(src) + self.embed(tgt))"
    with pytest.raises(KvportError, match="computes its logits from tgt too"):
        loading(code, model="Model")


# Arguments.

CALLS = {
    "none for a default": ("(self, ids, scale=2): return super().forward(ids) * (scale or 1)", "None"),
    "the length": ("(self, ids, n_tokens): return super().forward(ids[:, :n_tokens])", "8"),
    "a switch": (
        "(self, ids, last_bias=False): return super().forward(ids) - (not last_bias) * self.head.bias",
        "True",
    ),
    "a weight": ("(self, ids, bias): return F.linear(self.hidden(ids), self.head.weight, bias)", "net.head.bias"),
    "a table": ("(self, ids, waves): return super().forward(ids) + waves", "torch.arange(8.0)[:, None] / 9"),
    "a cache": (
        """(self, ids, where, store, hidden, pick):
        inputs, (q, *new) = self.heads(ids, where)
        k, v = (store[name].index_copy_(2, where, part) for name, part in zip("kv", new))
        mixed = F.scaled_dot_product_attention(q, k, v, ~hidden).transpose(1, 2).flatten(2)
        return self.head((inputs + mixed)[:, pick])""",
        "torch.arange(8), dict(zip('kv', torch.zeros(2, 1, 2, 20, 16))), "
        "torch.ones(8, 20).triu(1) > 0, torch.tensor([7])",
    ),
}


@pytest.mark.parametrize("kind", CALLS)
def test_the_scripts_call_shows_each_argument(kind, loading, net):
    forward, rest = CALLS[kind]
    loaded = loading(f"class Model(Net):\n    def forward{forward}\nnet = Model(2)\nnet(x[:1, :8], {rest})")
    assert_gives(loaded, net(IDS))
    assert loaded.context_length == {"a table": 8, "a cache": 20}.get(kind, 24)
    assert bool(loaded.module.convention.caches) == (kind == "a cache")


def test_an_argument_that_the_untrained_weights_gave(loading):
    code = "class Model(Net):\n def forward(self, ids, shift): return super().forward(ids) + shift\n"
    with pytest.raises(KvportError, match="needs shift"):
        loading(code + "net = Model(2); net(x, net.head.bias * 2)")


def test_a_model_that_is_built_on_the_meta_device(loading, net):
    code = "def Model():\n with torch.device('meta'): return Net(2)"
    assert_gives(loading(code, model="Model"), net(IDS))
