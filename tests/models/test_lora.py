"""Adapters, against peft's own unmerged forward pass."""

import copy

import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

from kvport_common import mapped
from kvport_common.errors import KvportError
from kvport_models import LoadOptions, describe, load
from quantizers import amend
from tiny_transformers import tiny_model

IDS = torch.tensor([[3, 9, 4, 11, 5], [9, 2, 6, 5, 3]])
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def trained(tuned):
    for weight in tuned.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    return tuned.eval()


@pytest.fixture
def tune(tmp_path, monkeypatch):
    def tune(kind="llama", grow=0, config=None, **settings):
        monkeypatch.chdir(tmp_path)
        tiny_model(kind, tie_word_embeddings=True).bfloat16().float().save_pretrained("base")
        base = transformers.AutoModelForCausalLM.from_pretrained("base")
        if grow:
            base.resize_token_embeddings(96 + grow, mean_resizing=False)
        config = config or peft.LoraConfig(**{"r": 2, "target_modules": "all-linear", **settings})
        tuned = trained(peft.get_peft_model(base, config))
        tuned.save_pretrained("run/checkpoint-3")
        monkeypatch.chdir(tmp_path / "run")  # The base's path is relative to where the trainer ran.
        return tuned.eval()

    return tune


def assert_loads(source, tuned, **options):
    loaded = load(source, LoadOptions(**options))
    torch.testing.assert_close(loaded.module(IDS), tuned(IDS).logits, atol=1e-4, rtol=0)
    assert not any("lora" in name for name in loaded.module.state_dict())
    assert "merged by peft" in " ".join(loaded.notes)
    return loaded


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kind": "gpt2"},
        {"use_dora": True, "use_rslora": True, "alpha_pattern": {"v_proj": 3}},
        {"target_modules": ["lm_head", "q_proj"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "grow": 3},
        {"grow": 3},
        {"grow": 2, "trainable_token_indices": [9, 96, 97]},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2], [1, 2]]},
    ],
    ids=str,
)
@pytest.mark.parametrize("size", ["small", "large"])
def test_an_adapter_folder(settings, size, tune, tmp_path, monkeypatch):
    """A large model's 16-bit weights stay in their file."""
    tuned = tune(**settings)
    if size == "large":
        transformers.AutoModelForCausalLM.from_pretrained("../base").bfloat16().save_pretrained("../narrow")
        monkeypatch.setattr(mapped, "LARGE_MODEL", 0)
        monkeypatch.setattr(mapped, "LARGE_TENSOR", 200)
    with mapped.scratch_in(tmp_path):
        assert_loads(tmp_path / "run", tuned, base_model="../narrow" if size == "large" else None)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Vera", {"r": 4}),
        ("AdaLora", {"total_step": 10}),
        ("IA3", {}),
        ("LNTuning", {}),
        ("FourierFT", {"n_frequency": 20}),
        ("OFT", {"oft_block_size": 8}),
    ],
)
def test_other_kinds_of_adapter(kind, settings, tune, tmp_path):
    assert_loads(tmp_path / "run", tune(config=getattr(peft, f"{kind}Config")(**settings)))


def test_the_unmerged_model_is_the_judge(tune, tmp_path):
    tuned = tune(target_modules=["q_proj"], trainable_token_indices=[9])
    loaded = assert_loads(tmp_path / "run", tuned)
    model = loaded.module.model
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.model.layers[0].self_attn.q_proj.weight.zero_()  # As if merging had gone wrong.
    torch.testing.assert_close(loaded.unsimplified(IDS), tuned(IDS).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(loaded.module(IDS), tuned(IDS).logits, atol=1e-2)


def test_factors_for_each_expert(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "base")
    factors = {}
    for name, weight in safetensors.torch.load_file(tmp_path / "base" / "model.safetensors").items():
        layer = f"base_model.model.{name.removesuffix('.weight')}"
        if ".experts." in name:
            factors[f"{layer}.lora_A.weight"] = 0.1 * torch.randn(2, weight.shape[1])
            factors[f"{layer}.lora_B.weight"] = 0.1 * torch.randn(weight.shape[0], 2)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules=["w1", "w2", "w3"], base_model_name_or_path=str(tmp_path / "base")
    )
    config.save_pretrained(tmp_path)
    safetensors.torch.save_file(factors, tmp_path / "adapter_model.safetensors")
    assert_loads(tmp_path, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("trained_as", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
def test_an_adapter_for_either_side_of_a_vision_language_model(trained_as, tmp_path):
    text = tiny_model("qwen3_5_text", layer_types=["full_attention"] * 2).config.to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    base = getattr(transformers, trained_as).from_pretrained(tmp_path / "base")
    tuned = trained(peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear")))
    tuned.save_pretrained(tmp_path)
    assert_loads(tmp_path, tuned)


def test_the_adapters_tokenizer_adds_its_end_token_and_its_rows(tune, tmp_path):
    tune()
    amend("checkpoint-3/adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(96)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>").save_pretrained("checkpoint-3")
    loaded = assert_loads(tmp_path / "run", peft.AutoPeftModelForCausalLM.from_pretrained("checkpoint-3"))
    assert loaded.vocabulary.eos_ids == [96, 1]


def test_trained_rows_with_no_embedding_and_no_tokenizer(tune, tmp_path):
    tuned = tune(grow=2, trainable_token_indices=[96, 97])
    tuned.save_pretrained("checkpoint-3", save_embedding_layers=False)
    assert_loads(tmp_path / "run", tuned)


def test_settings_that_are_off_and_a_byte_order_mark_change_nothing(tune, tmp_path):
    tuned, config = tune(), tmp_path / "run/checkpoint-3/adapter_config.json"
    amend(config, enable_lora=None, merge_weights=False)
    config.write_text(config.read_text("utf-8"), "utf-8-sig")
    assert_loads(tmp_path / "run", tuned)


def test_a_live_model_is_left_unmerged(tune):
    tuned = tune()
    before = copy.deepcopy(tuned.state_dict())
    assert_loads(tuned, tuned)
    torch.testing.assert_close(tuned.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("whole", [True, False])
def test_a_state_dict_with_factors_needs_their_scale(whole, tune, save, tmp_path):
    tuned = tune(lora_alpha=5, rank_pattern={"v_proj": 3})
    path = save({name: tensor for name, tensor in tuned.state_dict().items() if whole or "lora_" in name})
    with pytest.raises(KvportError, match="--set lora_alpha=N"):
        load(path, LoadOptions(base_model=tmp_path / "base"))
    assert_loads(path, tuned, base_model=tmp_path / "base", overrides={"lora_alpha": 5})


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("stored_in", ["checkpoint", "adapter_config.json"])
def test_a_state_dict_keeps_the_settings_that_its_factors_do_not_show(whole, stored_in, tune, save, tmp_path):
    """PiSSA rewrites the base's weights once: a whole state dict holds them rewritten already."""
    tuned = tune(init_lora_weights="pissa", alpha_pattern={"v_proj": 3})
    contents = {"model": {name: tensor for name, tensor in tuned.state_dict().items() if whole or "lora_" in name}}
    if stored_in == "checkpoint":
        contents["peft_config"] = tuned.peft_config
    else:
        tuned.peft_config["default"].save_pretrained(tmp_path)
    assert_loads(save(contents), tuned, base_model=tmp_path / "base")


def test_the_revision_of_an_adapters_base_is_not_asked_of_another_base(tune, tmp_path, monkeypatch):
    tuned, asked = tune(), []
    amend("checkpoint-3/adapter_config.json", base_model_name_or_path="first/base", revision="v2")

    def download_weights(repository):
        asked.append((repository.name, repository.revision))
        return tmp_path / "base" / "model.safetensors"

    monkeypatch.setattr("kvport_models.checkpoints.hub.Repository.download_weights", download_weights)
    for name in (None, "second/base"):
        assert_loads(tmp_path / "run", tuned, base_model=name, tokenizer="none")
    assert asked == [("first/base", "v2"), ("second/base", None)]


def test_a_refused_base_is_replaced_and_the_adapter_stays(tune, tmp_path):
    tune()
    amend(tmp_path / "base" / "config.json", quantization_config={"quant_method": "hqq"})
    with pytest.raises(KvportError, match="quant_method hqq") as refusal:
        load(tmp_path / "run")
    assert (refusal.value.remedy.source, refusal.value.remedy.options) == (None, {"base_model": "FLOAT_ORIGINAL"})


def test_factors_on_a_built_in_family(nanogpt, save):
    layer, down, up = "transformer.h.1.attn.c_attn", torch.randn(2, 32), torch.randn(96, 2)
    merged = {**nanogpt["model"], f"{layer}.weight": nanogpt["model"][f"{layer}.weight"] + 3 / 2 * up @ down}
    expected = load(save({**nanogpt, "model": merged}), LoadOptions(tokenizer="none")).module(IDS)
    nanogpt["model"] |= {f"{layer}.lora_A": down, f"{layer}.lora_B": up}
    found = load(save({**nanogpt, "lora_alpha": 3}), LoadOptions(tokenizer="none")).module(IDS)
    torch.testing.assert_close(found, expected)
    already_merged = save({**nanogpt, "model": nanogpt["model"] | merged, "lora_alpha": 3})
    found = load(already_merged, LoadOptions(tokenizer="none", overrides={"lora_alpha": 0})).module(IDS)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"base_model_name_or_path": "/gone/base"}, "/gone/base, is no folder here.*--base-model"),
        ({"target_modules": ["q_proj"]}, "has no place for"),
        ({"r": 5}, "cannot put this LORA adapter.*\\s+size mismatch"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "Megatron"),
        ({"use_newer_scaling": True}, "does not know the settings use_newer_scaling=True"),
        ({"peft_type": "NEWER"}, "does not know adapters of the type NEWER"),
        ({"task_type": "SEQ_CLS"}, "the adapter of a classifier or a reward model"),
        ({"task_type": "FEATURE_EXTRACTION"}, "the adapter of an embedding model"),
    ],
)
def test_an_adapter_that_does_not_fit(changes, reason, tune, tmp_path):
    tune()
    config = tmp_path / "run/checkpoint-3/adapter_config.json"
    amend(config, **changes)
    assert describe(config.parent)["family"] == "lora"
    with pytest.raises(KvportError, match=reason):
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
    with pytest.raises(KvportError, match=r"initial values: \S+lora_A"):
        load(tmp_path / "train.py")
