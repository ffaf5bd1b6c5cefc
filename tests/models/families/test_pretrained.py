"""transformers models, against the library's own forward pass."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from kvport_common.errors import KvportError
from kvport_models import LoadOptions, load
from tiny_transformers import tiny_model

IDS = torch.tensor([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
SMALL = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "eos_token_id": 2}
KINDS = {
    "gpt2": {"bos_token_id": 1},
    "bloom": {},
    "llama": {"intermediate_size": 24, "tie_word_embeddings": True},
    "mixtral": {"intermediate_size": 24, "num_key_value_heads": 1, "num_local_experts": 3},
}


def tiny(kind="llama"):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SMALL, **KINDS[kind])).eval()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes), "utf-8")


@pytest.fixture
def folder(tmp_path):
    tiny().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("kind", KINDS)
def test_sharded_folder(kind, tmp_path):
    original = tiny(kind)
    original.save_pretrained(tmp_path, max_shard_size="8KB")
    model = load(tmp_path)
    torch.testing.assert_close(model.module(IDS), original(IDS).logits)
    assert (model.family, model.vocabulary.eos_ids, model.defaults) == (
        "transformers",
        [2],
        {"top_k": 50, "overflow": "stop"},
    )
    assert model.context_length == getattr(original.config, "max_position_embeddings", 2048)
    assert len(list(model.module.parameters())) == len(list(original.parameters()))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_fine_tuned_state_dict_over_a_base_model(kind, tmp_path, save):
    original = tiny(kind)
    original.config.save_pretrained(tmp_path / "base")
    weights = {f"_orig_mod.{name}": tensor for name, tensor in original.state_dict().items()}
    path = save({"model": weights}, _use_new_zipfile_serialization=False)
    module = load(path, LoadOptions(base_model=tmp_path / "base")).module
    torch.testing.assert_close(module(IDS), original(IDS).logits)
    assert len(list(module.parameters())) == len(list(original.parameters()))


def test_generation_config_gives_the_defaults(folder):
    edit(folder / "generation_config.json", do_sample=False, top_p=0.9, top_k=0, eos_token_id=[2, 7])
    model = load(folder)
    assert model.defaults == {"temperature": 0.0, "top_p": 0.9, "overflow": "stop"}
    assert model.vocabulary.eos_ids == [2, 7]


def test_loading_is_strict(folder):
    weights = {
        name: tensor.clone() for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items()
    }
    weights["model.nrom.weight"] = weights.pop("model.norm.weight")
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with pytest.raises(KvportError, match=r"Missing: model.norm.weight \(nearest: model.nrom.weight"):
        load(folder)
    notes = load(folder, LoadOptions(allow_missing=("*.norm.*",), ignore_key=("*nrom*",))).notes
    assert "model.norm.weight" in notes[0] and "model.nrom.weight" in notes[1]


def test_set_changes_the_config(folder):
    assert load(folder, LoadOptions(overrides={"max_position_embeddings": 99})).context_length == 99
    with pytest.raises(KvportError, match="nearest: rms_norm_eps"):
        load(folder, LoadOptions(overrides={"rms_eps": 1}))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"num_hidden_layers": 10**9}, "past the limit"),
        ({"intermediate_size": 10**8}, "far larger"),
        ({"intermediate_size": 32}, "should be"),
        ({"model_type": "unheard-of"}, "cannot build"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
    ],
)
def test_config_that_cannot_work(changes, reason, folder):
    edit(folder / "config.json", **changes)
    with pytest.raises(KvportError, match=reason):
        load(folder)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}


@pytest.mark.parametrize("name", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_set_keeps_the_rotary_settings_that_it_does_not_name(kind, name, tmp_path):
    """The judge is transformers, on a config.json in the older form that holds the same change."""
    tiny_model(kind, rope_theta=1e3).save_pretrained(tmp_path)
    loaded = load(tmp_path, LoadOptions(overrides={name: YARN}))
    edit(tmp_path / "config.json", rope_parameters=None, rope_theta=1e3, rope_scaling=YARN)
    torch.testing.assert_close(loaded.module(IDS), AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits)


def test_longrope_ends_the_context_where_it_starts_to_matter(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    tiny_model("phi3", original_max_position_embeddings=16, rope_parameters=rope).save_pretrained(tmp_path)
    assert [load(tmp_path, LoadOptions(context=wanted)).context_length for wanted in (None, 48)] == [16, 48]


@pytest.mark.parametrize(
    ("saved_as", "what"),
    [
        (transformers.AutoModelForSequenceClassification, "a classifier or a reward model"),
        (transformers.AutoModelForTokenClassification, "a token classifier"),
        (transformers.AutoModel, "a decoder with no language-model head"),
    ],
)
def test_a_model_for_another_task_is_named(saved_as, what, tmp_path):
    (model := saved_as.from_config(tiny().config)).save_pretrained(tmp_path)
    for source in (tmp_path, model):
        with pytest.raises(KvportError, match=what):
            load(source)


def test_a_classifiers_weights_over_a_base_model_are_named(folder, save):
    weights = transformers.AutoModelForSequenceClassification.from_config(tiny().config).state_dict()
    with pytest.raises(KvportError, match=r"reward model: score\.weight is its head"):
        load(save(weights, "run/weights.pt"), LoadOptions(base_model=folder))


def test_an_embedder_exports_only_if_the_user_says_that_it_writes(folder):
    (folder / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling"}]', "utf-8")
    with pytest.raises(KvportError, match="is an embedding model"):
        load(folder)
    loaded = load(folder, LoadOptions(overrides={"architectures": ["LlamaForCausalLM"]}))
    torch.testing.assert_close(loaded.module(IDS), tiny()(IDS).logits)


def test_own_code_runs_only_when_trusted(folder, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "cache"))
    monkeypatch.syspath_prepend(folder / "cache")
    (folder / "own.py").write_text(
        f"open({str(folder / 'ran')!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n",
        "utf-8",
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit(folder / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(KvportError, match="--trust-remote-code"):
        load(folder)
    assert not (folder / "ran").exists()
    torch.testing.assert_close(load(folder, LoadOptions(trust_remote_code=True)).module(IDS), tiny()(IDS).logits)


def test_the_report_says_that_a_known_types_own_code_was_not_run(folder):
    edit(folder / "config.json", auto_map={"AutoModelForCausalLM": "own.Model"})
    assert "transformers' own LlamaForCausalLM" in load(folder).evidence[0]


def test_live_model_keeps_its_own_attention():
    original = tiny("mixtral").train()
    before = original.config._attn_implementation, original.config._experts_implementation, original.config.use_cache
    model = load(original)
    assert (
        model.module.model.config._attn_implementation == model.module.model.config._experts_implementation == "eager"
    )
    config = original.config
    assert (
        original.training and (config._attn_implementation, config._experts_implementation, config.use_cache) == before
    )
    torch.testing.assert_close(model.module(IDS), original.eval()(IDS).logits)
    assert (model.family, model.defaults) == ("transformers", {"top_k": 50, "overflow": "stop"})


def test_neural_compressor_over_conv1d_layers(tmp_path, save):
    original, name = tiny("gpt2"), "transformer.h.0.mlp.c_fc"
    codes = torch.randint(16, (16, 64))
    original.get_submodule(name).weight.data = (codes - 8) / 64
    original.config.save_pretrained(tmp_path / "base")
    weights = {key: tensor for key, tensor in original.state_dict().items() if key != f"{name}.weight"}
    weights[f"{name}.qweight"] = sum(codes[field::8] << 4 * field for field in range(8)).to(torch.int32)
    weights[f"{name}.qzeros"] = torch.full((1, 8), 0x77777777, dtype=torch.int32)
    weights[f"{name}.scales"] = torch.full((1, 64), 1 / 64).half()
    qconfig = {str((name, "Conv1D")): {"rtn": {"dtype": "int", "bits": 4, "group_size": 32}}}
    (tmp_path / "qconfig.json").write_text(json.dumps(qconfig), "utf-8")
    module = load(save(weights), LoadOptions(base_model=tmp_path / "base")).module
    torch.testing.assert_close(module(IDS), original(IDS).logits)


@pytest.mark.hub
def test_short_hub_name():
    model = load("gpt2")
    assert (model.source, model.context_length, model.vocabulary.size) == ("openai-community/gpt2", 1024, 50257)
    torch.testing.assert_close(
        model.module(IDS), AutoModelForCausalLM.from_pretrained(model.source)(IDS).logits, atol=1e-3, rtol=0
    )


@pytest.mark.hub
def test_nanogpt_of_gpt2_size_gets_its_tokenizer(nanogpt, save):
    table = torch.zeros(50304, 32)
    nanogpt["model"] |= {"lm_head.weight": table, "transformer.wte.weight": table}
    nanogpt["model_args"]["vocab_size"] = 50304
    vocabulary = load(save(nanogpt)).vocabulary
    assert (vocabulary.size, vocabulary.start_ids, vocabulary.eos_ids) == (50257, [198], [])
