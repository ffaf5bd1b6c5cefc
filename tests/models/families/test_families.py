"""Each family against the logits and greedy ids of its original code."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from kvport_common.errors import KvportError
from kvport_models import LoadOptions, load

CASES = Path(__file__).parents[2] / "data" / "checkpoints"
NAMES = sorted(path.parent.name for path in CASES.glob("*/expected.npz") if path.parent.name != "reallm-gate")
OVERRIDES = [
    (name, setting, override)
    for name in NAMES
    for setting, override in json.loads((CASES / name / "case.json").read_text("utf-8")).get("overrides", {}).items()
]


def greedy(model, prompt, total):
    ids = prompt.tolist()
    while len(ids) < total:
        ids.append(int(model.module(torch.tensor([ids[-model.context_length :]]))[0, -1].argmax()))
    return ids


@pytest.mark.parametrize("name", NAMES)
def test_case_gives_the_original_logits_and_tokens(name, assert_matches):
    base = CASES / name / "base"
    model = assert_matches(CASES / name, name, tokenizer=None, base_model=base if base.exists() else None)
    expected = np.load(CASES / name / "expected.npz")
    model.module = copy.deepcopy(model.module)
    assert greedy(model, expected["greedy_prompt"], len(expected["greedy_ids"])) == expected["greedy_ids"].tolist()
    assert model.vocabulary.size == expected["logits"].shape[-1]
    assert model.module(torch.tensor([[1]])).isfinite().all()
    assert not any(module.training for module in model.module.modules())


@pytest.mark.parametrize(("name", "setting", "override"), OVERRIDES)
def test_set_gives_the_original_overrides(name, setting, override, assert_matches):
    assert_matches(CASES / name, name, override["file"], overrides={setting: override["value"]})


@pytest.mark.parametrize(
    ("name", "overrides", "reason"),
    [
        ("nanogpt-char", {"block_size": 64}, "learned only 32 positions"),
        ("nanogpt-char", {"n_heads": 2}, "no such setting.*n_head"),
        ("nanogpt-char", {"n_head": 5}, "does not divide"),
        ("nanogpt-char", {"n_layer": "two"}, "n_layer.*integer"),
        ("nanogpt-char", {"n_embd": 16}, r"\[37, 32\] and should be \[37, 16\]"),
        ("reallm-default", {"block_size": 33}, "learned only 32"),
        ("reallm-default", {"rope_length": 4}, "rotary"),
        ("reallm-rope-gqa", {"rope_length": 5}, "even"),
        ("reallm-rope-gqa", {"rope_length": 10}, "at most"),
        ("reallm-rope-gqa", {"sym_rot_num_angles": 8}, "soap"),
        ("cognet-char", {"working_slots": 50}, "add up to 336"),
        ("rdt-gqa", {"n_loops": 0}, "n_loops"),
    ],
)
def test_impossible_setting_is_refused_with_the_reason(name, overrides, reason):
    with pytest.raises(KvportError, match=reason):
        load(CASES / name, LoadOptions(overrides=overrides))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"qconfig": "qconfig.json"}, "--qconfig does not apply"),
        ({"base_model": "gpt2"}, "--base-model does not apply"),
        ({"model_config": "a.py:B"}, "--model-config does not apply"),
        ({"trust_remote_code": True}, "--trust-remote-code does not apply"),
        ({"context": 33}, "more than the model's 32"),
        ({"eos_token_id": (37,)}, "between 0 and 36"),
        ({"family": "cognet"}, "does not have the tensors of such a family"),
    ],
)
def test_option_that_cannot_apply_is_refused(options, reason):
    with pytest.raises(KvportError, match=reason):
        load(CASES / "nanogpt-char", LoadOptions(**options))


def test_conventions_and_their_overrides():
    plain = load(CASES / "reallm-window-swiglu-spm")
    assert [plain.vocabulary.spec["pieces"][n] for n in plain.vocabulary.start_ids] == ["\n"]
    assert (plain.vocabulary.eos_ids, plain.defaults) == ([], {"temperature": 0.8, "top_k": 200})
    options = LoadOptions(bos_token_id=0, eos_token_id=(1, 2), defaults={"top_k": 5}, context=8)
    changed = load(CASES / "reallm-window-swiglu-spm", options)
    assert (changed.vocabulary.start_ids, changed.vocabulary.eos_ids, changed.context_length) == ([0], [1, 2], 8)
    assert changed.defaults == {"temperature": 0.8, "top_k": 5}


def test_cognet_memory_split_is_the_presets_and_can_be_set(assert_matches):
    assert "(48, 96, 192)" in load(CASES / "cognet-char").evidence[0]
    split = {"working_slots": 48, "episodic_slots": 96, "semantic_slots": 192}
    assert assert_matches(CASES / "cognet-char", "cognet-char", overrides=split).evidence[0].startswith("The context")
    with pytest.raises(AssertionError):
        assert_matches(CASES / "cognet-char", "cognet-char", overrides=dict.fromkeys(split, 112))


def test_cognet_memory_of_no_preset_is_not_split_by_a_guess(save):
    contents = torch.load(CASES / "cognet-bpe" / "best.pt")
    weights = contents["model_state_dict"]
    weights |= {name: tensor[:70] for name, tensor in weights.items() if "memory.memory_" in name}
    with pytest.raises(KvportError, match="70 memory slots"):
        load(save(contents))


def test_cognet_of_256_symbols_falls_back_to_code_points(save):
    contents = torch.load(CASES / "cognet-bpe" / "best.pt")
    for name in ("encoder.token_emb.weight", "output_proj.weight"):
        contents["model_state_dict"][name] = contents["model_state_dict"][name][:256]
    vocabulary = load(save(contents)).vocabulary
    assert (vocabulary.spec["pieces"][65], vocabulary.size, vocabulary.start_ids) == ("A", 256, [0])


def mythos_weights(name):
    stand_in = type("MythosConfig", (), {"__module__": "open_mythos.main"})
    with torch.serialization.safe_globals([stand_in]):
        return torch.load(CASES / name / "step_0000130.pt")["model"]


@pytest.mark.parametrize(("name", "threshold"), [("rdt-gqa", 0.99), ("rdt-mla", 0.9)])
def test_openmythos_bare_weights_give_all_settings_but_the_threshold(name, threshold, save, assert_matches):
    path = save(mythos_weights(name))
    with pytest.raises(KvportError, match=r"stores no act_threshold\."):
        load(path)
    assert_matches(path, name, overrides={"act_threshold": threshold})


def test_openmythos_extra_loops_reuse_the_last_scale(save):
    weights = mythos_weights("rdt-gqa")
    weights["recurrent.lora.scale.weight"] = weights["recurrent.lora.scale.weight"][[0, 1, 2, 3, 3, 3]]
    ids = torch.arange(40).view(2, 20)
    looped = load(CASES / "rdt-gqa", LoadOptions(overrides={"n_loops": 6})).module(ids)
    bare = LoadOptions(tokenizer="none", overrides={"act_threshold": 0.99})
    torch.testing.assert_close(looped, load(save(weights), bare).module(ids))
    assert not torch.allclose(looped, load(CASES / "rdt-gqa").module(ids))


def test_neural_compressor_weights_under_any_name(tmp_path, assert_matches):
    case = CASES / "teq-int4-asym"
    weights = shutil.copy(case / "quantized_weight.pt", tmp_path / "teq.weights")
    with pytest.raises(KvportError, match="--qconfig"):
        load(weights, LoadOptions(base_model=case / "base"))
    with pytest.raises(KvportError, match="--base-model"):
        load(case)
    with pytest.raises(KvportError, match="no linear layer"):
        load(case, LoadOptions(base_model=CASES / "rtn-int8" / "base"))
    model = assert_matches(weights, case.name, base_model=case / "base", qconfig=case / "qconfig.json")
    assert sum(hasattr(module, "codes") for module in model.module.modules()) == 14


@pytest.mark.parametrize(
    ("old", "new", "reason"), [('"int"', '"nf4"', "nf4"), ('"bits": 4', '"bits": 8', "do not fit")]
)
def test_neural_compressor_settings_that_do_not_fit(old, new, reason, tmp_path):
    case = CASES / "gptq-int4"
    (tmp_path / "q.json").write_text((case / "qconfig.json").read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(KvportError, match=reason):
        load(case, LoadOptions(base_model=case / "base", qconfig=tmp_path / "q.json"))


def test_safetensors_with_one_of_the_tied_names(nanogpt, tmp_path, assert_matches):
    del nanogpt["model"]["transformer.wte.weight"]
    safetensors.torch.save_file(nanogpt["model"], tmp_path / "w.safetensors")
    with pytest.raises(KvportError, match="n_head is not stored"):
        load(tmp_path, LoadOptions(family="nanogpt"))
    (tmp_path / "args.json").write_text(json.dumps(nanogpt["model_args"]), "utf-8-sig")
    module = assert_matches(tmp_path, config=tmp_path / "args.json", family="nanogpt").module
    assert module.lm_head.weight is module.transformer.wte.weight
