"""However a trainer saved its weights, they give the clean file's logits; whatever does not fit is named."""

import json
import pickle
import shutil

import pytest
import torch

from kvport_common.errors import KvportError
from kvport_models import LoadOptions, describe, load


@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "module.{}".format,
        "module._orig_mod.{}".format,
        "_orig_mod.module.{}".format,
        lambda name: name.replace(".attn.", "._orig_mod.attn._orig_mod."),
    ],
)
def test_prefixes(rename, nanogpt, save, assert_matches):
    nanogpt["model"] = {rename(name): tensor for name, tensor in nanogpt["model"].items()}
    assert_matches(save(nanogpt))


@pytest.mark.parametrize("wrapper", ["model_state_dict", "state_dict", "model_state", "any_other_name", None])
def test_wrappers(wrapper, nanogpt, save, assert_matches):
    weights = nanogpt.pop("model")
    contents = {**nanogpt, wrapper: weights} if wrapper else weights
    assert_matches(save(contents), overrides={"n_head": nanogpt["model_args"]["n_head"]}, family="nanogpt")


def test_stale_masks_are_dropped_but_a_lookalike_is_not(nanogpt, save, assert_matches):
    nanogpt["model"]["transformer.h.0.attn.bias"] = torch.ones(1, 1, 64, 64).tril()
    nanogpt["model"]["transformer.h.0.attn.masked_bias"] = torch.tensor(-1e4)
    assert_matches(save(nanogpt))
    nanogpt["model"]["transformer.h.0.attn.bias"] = torch.rand(1, 1, 32, 32).tril()
    with pytest.raises(KvportError, match=r"Unused: transformer.h.0.attn.bias"):
        load(save(nanogpt))


def test_misnamed_key_stops_with_the_nearest_name(nanogpt, save):
    nanogpt["model"]["transformer.h.1.mlp.cfc.weight"] = nanogpt["model"].pop("transformer.h.1.mlp.c_fc.weight")
    with pytest.raises(KvportError, match=r"Missing: \S+c_fc.weight \(nearest: transformer.h.1.mlp.cfc.weight"):
        load(save(nanogpt))


def test_ignored_key_is_reported(nanogpt, save, assert_matches):
    nanogpt["model"]["value_head.weight"] = torch.ones(1, 32)
    assert "value_head.weight" in assert_matches(save(nanogpt), ignore_key=("value_head.*",)).notes[0]


def test_weights_that_a_cast_untied_are_tied_again(nanogpt, save):
    nanogpt["model"] = {name: tensor.half() for name, tensor in nanogpt["model"].items()}
    module = load(save(nanogpt), LoadOptions(tokenizer="none")).module
    assert module.lm_head.weight is module.transformer.wte.weight
    assert {parameter.dtype for parameter in module.parameters()} == {torch.float32}


def test_a_head_that_really_differs_is_kept(nanogpt, save):
    head = nanogpt["model"]["lm_head.weight"] = nanogpt["model"]["lm_head.weight"].clone()
    head[-1] += 1
    module = load(save(nanogpt), LoadOptions(tokenizer="none")).module
    assert torch.equal(module.lm_head.weight, head) and not torch.equal(module.transformer.wte.weight, head)


def test_diverged_weights_are_named(nanogpt, save):
    nanogpt["model"]["transformer.ln_f.weight"][3] = torch.nan
    with pytest.raises(KvportError, match=r"ln_f.weight holds NaN"):
        load(save(nanogpt))


def test_model_outlives_its_file(nanogpt, save, assert_matches):
    path = save(nanogpt)
    module, ids = assert_matches(path).module, torch.tensor([[1, 2]])
    before = module(ids)
    path.write_bytes(b"")
    assert torch.equal(module(ids), before)


def test_folder_order(tmp_path, save):
    order = ["ckpt.pt", "best.pt", "latest.pt", "step_100.pt", "step_20.pt", "run_best.pt", "other.pth"]
    (tmp_path / "train.bin").write_bytes(b"\0\0")
    for name in order:
        save({"weight": torch.ones(2, 2)}, name)
    for name in order:
        assert describe(tmp_path)["path"] == str(tmp_path / name)
        (tmp_path / name).unlink()
    with pytest.raises(KvportError, match="holds no weights file"):
        load(tmp_path)
    save({}, "a.pt"), save({}, "b.pt")
    with pytest.raises(KvportError, match=r"several weights files: a.pt, b.pt"):
        load(tmp_path)
    with pytest.raises(KvportError, match="no file or folder"):
        load(tmp_path / "c.pt")


def test_tokenizer_is_found_where_the_script_looks(nanogpt, save, cases, tmp_path):
    path = save(nanogpt, "mon modèle/out/ckpt.pt")
    with pytest.raises(KvportError, match="No tokenizer was found for this model of 37 symbols"):
        load(path)
    data = tmp_path / "mon modèle" / "data" / nanogpt["config"]["dataset"]
    data.mkdir(parents=True)
    shutil.copy(cases / "nanogpt-char" / "meta.pkl", data)
    assert load(path).vocabulary.origin == str(data / "meta.pkl")


@pytest.mark.parametrize("size", [30, 36, 38, 65])
def test_tokenizer_of_another_run_names_both_sizes(size, nanogpt, save, tmp_path):
    itos = {number: chr(65 + number) for number in range(size)}
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": itos, "stoi": {c: n for n, c in itos.items()}}))
    with pytest.raises(KvportError, match=f"has {size} symbols and the model has 37"):
        load(save(nanogpt))


def test_padded_head_keeps_the_tokenizer_size(nanogpt, save, cases):
    padded = torch.nn.functional.pad(nanogpt["model"]["lm_head.weight"], (0, 0, 0, 27))
    nanogpt["model"] |= {"lm_head.weight": padded, "transformer.wte.weight": padded}
    nanogpt["model_args"]["vocab_size"] = 64
    assert load(save(nanogpt), LoadOptions(tokenizer=cases / "nanogpt-char")).vocabulary.size == 37


def test_describe(cases):
    original = torch.load(cases / "nanogpt-compiled-nobias" / "ckpt.pt")
    record = describe(cases / "nanogpt-compiled-nobias")
    assert (record["family"], record["keys"], record["step"]) == ("nanogpt", list(original), original["iter_num"])
    assert record["settings"] == original["model_args"]
    unique = [tensor for name, tensor in original["model"].items() if "lm_head" not in name]
    assert record["parameters"] == sum(tensor.numel() for tensor in unique)
    assert {"drop the prefix _orig_mod.", "leave optimizer unread"} <= set(record["cleanup"])


def test_describe_what_cannot_be_exported(cases, save):
    assert describe(cases / "reallm-gate")["settings"]["gate"] is True
    assert describe(cases / "gptq-int4")["settings"]["quantization"][0]["bits"] == 4
    record = describe(save({"net": {"w": torch.ones(2, 3)}, "config": {"lr": float("nan"), 1: torch.float16}}))
    assert (record["family"], record["parameters"]) == (None, 6) and "--model" in record["problem"]
    assert json.loads(json.dumps(record, allow_nan=False))["settings"] == {"lr": "nan", "1": "float16"}
