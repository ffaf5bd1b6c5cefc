"""Adapters, against peft's own unmerged forward pass."""

import copy
import json

import peft
import pytest
import torch
import transformers

from kvport_models import LoadError, LoadOptions, describe, load
from tiny_transformers import tiny_model

IDS = torch.tensor([[3, 9, 4, 11, 5], [9, 2, 6, 5, 3]])
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture
def tune(tmp_path, monkeypatch):
    def tune(kind="llama", grow=0, **settings):
        monkeypatch.chdir(tmp_path)
        tiny_model(kind, tie_word_embeddings=True).save_pretrained("base")
        base = transformers.AutoModelForCausalLM.from_pretrained("base")
        if grow:
            base.resize_token_embeddings(96 + grow, mean_resizing=False)
        tuned = peft.get_peft_model(base, peft.LoraConfig(**{"r": 2, "target_modules": "all-linear", **settings}))
        for weight in tuned.parameters():
            weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
        tuned.save_pretrained("run/checkpoint-3")
        monkeypatch.chdir(tmp_path / "run")  # The base's path is relative to where the trainer ran.
        return tuned.eval()

    return tune


def assert_loads(source, tuned, **options):
    loaded = load(source, LoadOptions(**options))
    torch.testing.assert_close(loaded.module(IDS), tuned(IDS).logits, atol=1e-4, rtol=0)
    assert not any("lora" in name for name in loaded.module.state_dict())
    assert "merged by peft" in " ".join(loaded.notes)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kind": "gpt2"},
        {"use_dora": True, "use_rslora": True, "alpha_pattern": {"v_proj": 3}},
        {"target_modules": ["lm_head", "q_proj"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "grow": 3},
        {"grow": 3},
    ],
    ids=str,
)
def test_an_adapter_folder(settings, tune, tmp_path):
    assert_loads(tmp_path / "run", tune(**settings))


def test_a_live_model_is_left_unmerged(tune):
    tuned = tune()
    before = copy.deepcopy(tuned.state_dict())
    assert_loads(tuned, tuned)
    torch.testing.assert_close(tuned.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("whole", [True, False])
def test_a_state_dict_with_factors_needs_their_scale(whole, tune, save, tmp_path):
    tuned = tune(lora_alpha=5, rank_pattern={"v_proj": 3})
    path = save({name: tensor for name, tensor in tuned.state_dict().items() if whole or "lora_" in name})
    with pytest.raises(LoadError, match="--set lora_alpha=N"):
        load(path, LoadOptions(base_model=tmp_path / "base"))
    assert_loads(path, tuned, base_model=tmp_path / "base", overrides={"lora_alpha": 5})


def test_factors_on_a_built_in_family(nanogpt, save):
    layer, down, up = "transformer.h.1.attn.c_attn", torch.randn(2, 32), torch.randn(96, 2)
    merged = {**nanogpt["model"], f"{layer}.weight": nanogpt["model"][f"{layer}.weight"] + 3 / 2 * up @ down}
    expected = load(save({**nanogpt, "model": merged}), LoadOptions(tokenizer="none")).module(IDS)
    nanogpt["model"] |= {f"{layer}.lora_A": down, f"{layer}.lora_B": up}
    found = load(save({**nanogpt, "lora_alpha": 3}), LoadOptions(tokenizer="none")).module(IDS)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"base_model_name_or_path": "/gone/base"}, "/gone/base, is no folder here.*--base-model"),
        ({"target_modules": ["q_proj"]}, "has no place for"),
        ({"r": 5}, "cannot put this LORA adapter.*size mismatch"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "Megatron"),
    ],
)
def test_an_adapter_that_does_not_fit(changes, reason, tune, tmp_path):
    tune()
    config = tmp_path / "run/checkpoint-3/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    assert describe(config.parent)["family"] == "lora"
    with pytest.raises(LoadError, match=reason):
        load(config.parent)


@pytest.mark.usefixtures("own_imports")
def test_a_script_that_loads_an_adapter_or_trains_one(tune, tmp_path):
    tuned = tune()
    start = "import peft, torch, transformers as t\nbase = t.AutoModelForCausalLM.from_pretrained('../base')\n"
    (tmp_path / "sample.py").write_text(
        start + "peft.PeftModel.from_pretrained(base, 'checkpoint-3').generate(torch.tensor([[5, 6]]))"
    )
    assert_loads(tmp_path / "sample.py", tuned)
    (tmp_path / "train.py").write_text(
        start + "model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules='all-linear'))\n"
        "data = [{'input_ids': [5, 6], 'labels': [5, 6]}]\n"
        "t.Trainer(model, t.TrainingArguments('.', use_cpu=True), train_dataset=data).train()"
    )
    assert_loads(tmp_path / "run", tuned, script=tmp_path / "train.py")
    with pytest.raises(LoadError, match=r"initial values: \S+lora_A"):
        load(tmp_path / "train.py")
