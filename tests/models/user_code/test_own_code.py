"""--model: how the user's constructor and forward pass are called."""

import argparse
import copy
import importlib
import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

from kvport_common.errors import KvportError
from kvport_models import LoadOptions, load

pytestmark = pytest.mark.usefixtures("own_imports")

STAND_INS = Path(__file__).parents[2] / "user_models"
IDS = torch.tensor([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3], [5, 8, 9, 7, 9]])
SETTINGS = {"width": 6, "gain": 2.0, "block_size": 8, "learning_rate": 0.1, "device": "cuda"}
SOURCE = """
from __future__ import annotations
import dataclasses, enum, types, typing
import pydantic, torch
from torch import nn

@dataclasses.dataclass
class Config:
    width: int
    gain: float = 1.0

class Core(nn.Module):
    def __init__(self, width, gain=1.0):
        super().__init__()
        print("built")
        self.table, self.head, self.drop, self.gain = nn.Embedding(11, width), nn.Linear(width, 11), nn.Dropout(), gain

    def hidden(self, ids):
        return self.drop(self.table(ids)).cumsum(1) * self.gain

    def forward(self, ids):
        return self.head(self.hidden(ids))

    scores = forward
"""


@pytest.fixture
def own(tmp_path, save):
    """Write `code` after SOURCE, save a checkpoint of Core, and give a loader and Core's own logits."""

    def own(code="", contents=lambda weights: {"model": weights, "config": SETTINGS}):
        path = tmp_path / "code" / "network.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(SOURCE + code, "utf-8")
        core = runpy.run_path(str(path))["Core"](6, 2.0).eval()
        checkpoint = save(contents(core.state_dict()))

        def loader(name="Model", **options):
            return load(checkpoint, LoadOptions(model=f"{path}:{name}", **options))

        return loader, core(IDS)

    return own


CONSTRUCTORS = {
    "keywords": "Model = Core",
    "annotated": "class Model(Core):\n def __init__(self, c: Config): super().__init__(c.width, c.gain)",
    "optional": "def Model(config: typing.Optional[Config] = None): return Core(config.width, config.gain)",
    "attributes": "def Model(config): m = Core(config.width, config.gain); m.config = config; return m",
    "vars": "def Model(args): return Core(vars(args)['width'], args.gain)",
    "dict": "def Model(cfg: dict): return Core(cfg['width'], cfg['gain'])",
    "device": "def Model(width, /, gain, device): return Core(width, gain).to(device)",
    "any keyword": "def Model(**given): return Core(given['width'], given['gain']).to(given['device'])",
    "passed on": "class Model(Core):\n def __init__(self, gain, **rest): super().__init__(gain=gain, **rest)",
    "pydantic": "class P(pydantic.BaseModel, extra='forbid'):\n width: int\n gain: float\n"
    "def Model(p: P): return Core(p.width, p.gain)",
    "plain class": "class C:\n width = 3\n gain = 1.0\ndef Model(c: C): return Core(c.width, c.gain)",
}


@pytest.mark.parametrize("style", CONSTRUCTORS)
def test_constructors(style, own, capsys):
    loader, expected = own(CONSTRUCTORS[style])
    capsys.readouterr()
    model = loader()
    torch.testing.assert_close(copy.deepcopy(model.module)(IDS), expected)
    assert (model.family, model.context_length, capsys.readouterr().out) == ("custom", 8, "")


FORWARDS = {
    "loss first": "(self, idx, targets): return torch.tensor(0.0), self.scores(idx)",
    "hidden first": "(self, x): return self.hidden(x), self.scores(x), None",
    "object": "(self, input_ids=None): return types.SimpleNamespace(logits=self.scores(input_ids))",
    "needs mask": "(self, labels=None, input_ids=None, attention_mask=None): "
    "return {'logits': self.scores(input_ids * attention_mask)}",
    "other mask": "(self, input_ids, attention_mask=None): assert not attention_mask; return self.scores(input_ids)",
    "any keyword": "(self, **batch): return self.scores(batch['input_ids'] * batch['attention_mask'])",
    "flat": "(self, x): return self.scores(x).flatten(0, 1), None",
    "classes second": "(self, x): return self.scores(x).mT",
    "length first": "(self, x): return self.scores(x).transpose(0, 1)",
    "reads columns": "(self, x): return self.scores(x.T).transpose(0, 1)",
    "last only": "(self, x, targets=None): return self.scores(x)[:, [-1]], None",
    "last only, flat": "(self, x): return self.scores(x)[:, -1]",
}


@pytest.mark.parametrize("style", FORWARDS)
def test_forward_passes(style, own):
    loader, expected = own(f"class Model(Core):\n def forward{FORWARDS[style]}")
    torch.testing.assert_close(loader().module(IDS), expected[:, -1:] if "last" in style else expected)


@pytest.mark.parametrize(
    "contents",
    [
        lambda weights: {"model_state": weights, "config": {"model": SETTINGS, "gain": 5}},
        lambda weights: {"model": weights, "model_args": SETTINGS, "config": {"gain": 5}},
        lambda weights: {"model": weights, "cfg": argparse.Namespace(**SETTINGS)},
        lambda weights: {"model": weights, **SETTINGS},
        lambda weights: {"state_dict": {f"net.{k}": v for k, v in weights.items()}, "hyper_parameters": SETTINGS},
    ],
)
def test_where_settings_are_stored(contents, own):
    loader, expected = own(contents=contents)
    torch.testing.assert_close(loader("Core").module(IDS), expected)


def test_settings_from_a_file_then_set(own, tmp_path):
    loader, expected = own(contents=lambda weights: weights)
    with pytest.raises(KvportError, match="Core needs width"):
        loader("Core")
    (tmp_path / "c.json").write_text(json.dumps({"width": 6, "gain": 7}), "utf-8-sig")
    with pytest.raises(KvportError, match="--context"):
        loader("Core", config="c.json")
    torch.testing.assert_close(loader("Core", config="c.json", overrides={"gain": 2}, context=9).module(IDS), expected)


def test_set_reaches_the_forward_pass(own):
    loader, expected = own("class Model(Core):\n def forward(self, x, times=1): return self.scores(x) * times")
    torch.testing.assert_close(loader(overrides={"times": 3}).module(IDS), 3 * expected)


def test_masks_and_ties_need_no_flag(own):
    code = """
class Model(Core):
    def __init__(self, width, gain):
        super().__init__(width, gain)
        self.register_buffer("causal", torch.ones(8, 8).tril())
        self.same = self.table
"""
    loader, expected = own(code)
    torch.testing.assert_close(loader().module(IDS), expected)


@pytest.mark.parametrize(
    ("code", "options", "reason"),
    [
        ("", {"name": "Cor"}, "no class or function Cor .nearest: Core"),
        ("Model = Core", {"overrides": {"gian": 1}}, "no such setting .nearest: gain"),
        ("Model = Core", {"overrides": {"width": 7}}, "should be"),
        ("Model = Core", {"overrides": {"width": 10**7}}, "far larger"),
        ("Model = Core", {"base_model": "gpt2"}, "does not apply"),
        ("Model = Config", {}, "not a torch.nn.Module"),
        ("def Model(): raise SystemExit('no GPU')", {}, "no GPU"),
        ("def Model(): return nn.ModuleList(nn.Linear(1, 1) for _ in range(10**9))", {}, "far larger"),
        ("def Model(): m = Core(6); m.head.weight = m.table.weight; return m", {}, "ties head.weight"),
        ("class Model(Core):\n def forward(self, x, memory): pass", {}, "needs memory"),
        ("class Model(Core):\n def forward(self, x): return x", {}, "returns no logits"),
        ("class Model(Core):\n def forward(self, x): return 1 / 0", {}, "ZeroDivisionError"),
    ],
)
def test_mistakes_are_explained(code, options, reason, own):
    with pytest.raises(KvportError, match=reason):
        own(code)[0](**options)


def test_pickled_class_among_the_settings_is_not_guessed(own):
    loader, _ = own(contents=lambda weights: {"model": weights, "config": {**SETTINGS, "gain": torch.nn.GELU}})
    with pytest.raises(KvportError, match=r"gain is a pickled torch.nn.modules.activation.GELU"):
        loader("Core")


@pytest.mark.parametrize(
    ("model", "reason"), [("model.py", "FILE.py:Name"), ("absent.py:A", "no file"), ("absent.module:A", "be imported")]
)
def test_code_that_cannot_be_found(model, reason, cases):
    with pytest.raises(KvportError, match=reason):
        load(cases / "nanogpt-char", LoadOptions(model=model))


def test_two_files_of_one_name(own, tmp_path):
    loader, expected = own("Model = Core")
    loader()
    other = tmp_path / "network.py"
    other.write_text(SOURCE + "class Model(Core):\n def forward(self, x): return -self.scores(x)", "utf-8")
    torch.testing.assert_close(load("ckpt.pt", LoadOptions(model="network.py:Model")).module(IDS), -expected)


def test_mythos_rdt_recipe(save):
    source = STAND_INS / "mythos_rdt" / "model.py"
    sys.path.insert(0, str(source.parent))
    names = runpy.run_path(str(source))
    sys.path.pop(0), sys.modules.pop("shared"), sys.modules.pop("shared.faith")
    original = names["MythosRDTModel"](names["MythosRDTConfig"]()).eval()
    recipe = {"model": f"{source}:MythosRDTModel", "model_config": f"{source}:MythosRDTConfig", "tokenizer": "bytes"}
    model = load(save({"model_state_dict": original.state_dict()}), LoadOptions(**recipe, bos_token_id=1))
    torch.testing.assert_close(model.module(IDS), original(IDS))
    assert (model.context_length, model.vocabulary.start_ids) == (48, [1])

    older = save({name: tensor for name, tensor in original.state_dict().items() if "faith" not in name}, "older.pt")
    with pytest.raises(KvportError, match=r"Missing: faith\."):
        load(older, LoadOptions(**recipe))
    first, second = (load(older, LoadOptions(**recipe, allow_missing=("*faith*",))) for _ in range(2))
    assert "faith.strength" in first.notes[0]
    assert torch.equal(first.module(IDS), second.module(IDS))


@pytest.mark.parametrize("place", ["taoTrain.{}", str(STAND_INS / "taoTrain" / "{}.py")])
def test_taotrain_recipe(place, save):
    sys.path.insert(0, str(STAND_INS))
    config = importlib.import_module("taoTrain.config").ModelConfig(hidden_dim=8, num_layers=2, max_seq_length=12)
    original = importlib.import_module("taoTrain.models").get_model(config, torch.device("cpu"))
    path = save({"model_state": original.state_dict(), "config": {"model": config.model_dump(), "seed": 1}})
    options = LoadOptions(
        model=place.format("models") + ":get_model", model_config=place.format("config") + ":ModelConfig"
    )
    model = load(path, options)
    expected = original(input_ids=IDS, attention_mask=torch.ones_like(IDS), labels=None)["logits"]
    torch.testing.assert_close(model.module(IDS), expected)
    torch.testing.assert_close(model.module(IDS[:2]), expected[:2])  # A kernel left from three rows would not fit.
    assert model.context_length == 12
