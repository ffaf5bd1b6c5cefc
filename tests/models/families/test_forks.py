"""A built-in family takes its own trainer's checkpoints, and none that other code may have written."""

import numpy as np
import pytest
import torch

from kvport_common.errors import KvportError
from kvport_models import LoadOptions, load

IDS_ONLY = LoadOptions(tokenizer="none")


@pytest.mark.parametrize(
    ("place", "name", "value"),
    [
        ("model_args", "embedding_gain", 3.0),
        ("model_args", "temperature", 0.5),
        ("config", "use_rope", True),
        ("model_args", "exploration", 0.1),
    ],
)
def test_a_setting_that_the_family_lacks_means_a_fork(place, name, value, nanogpt, save, assert_matches):
    nanogpt[place][name] = value
    with pytest.raises(KvportError, match=f"no setting {name}, so .* fork") as refusal:
        load(save(nanogpt), IDS_ONLY)
    assert "script" in refusal.value.remedy.options
    assert_matches(save(nanogpt), ignore_setting=(name,))


def test_settings_that_are_off_or_concern_training_are_no_obstacle(nanogpt, save, assert_matches):
    nanogpt["model_args"] |= {"use_rope": False, "window": None, "attn_dropout": 0.1, "init_std": 0.02, "flash": True}
    nanogpt["config"] |= {"muon_lr": 0.02, "seed": 1, "num_workers": 4, "sample_every": 50, "temperature": 0.8}
    assert_matches(save(nanogpt))


def test_a_fork_of_cognet(cases, save):
    contents = torch.load(cases / "cognet-char" / next((cases / "cognet-char").glob("*.pt")).name)
    contents["config"]["residual_scale"] = 0.5
    with pytest.raises(KvportError, match="CogNet has no setting residual_scale"):
        load(save(contents), IDS_ONLY)


def test_nanogpts_names_without_its_marks(nanogpt, save, assert_matches):
    """As build-nanogpt saves them, whose GELU is another."""
    path = save({"model": nanogpt["model"], "config": nanogpt["model_args"]})
    with pytest.raises(KvportError, match=r"none of its trainer's marks.*--script.*--family nanogpt"):
        load(path, IDS_ONLY)
    assert "--family" in assert_matches(path, family="nanogpt").stand_in


def test_the_stored_loss_is_measured_on_the_validation_data(cases, nanogpt, save, tmp_path):
    """The data is text that the model wrote itself, and the stored loss is the one that it has there."""
    module, generator = load(cases / "nanogpt-char").module, torch.Generator().manual_seed(0)
    ids = torch.zeros(1, 1, dtype=torch.long)
    for _ in range(400):
        following = torch.multinomial(module(ids[:, -32:])[:, -1].softmax(-1), 1, generator=generator)
        ids = torch.cat([ids, following], 1)
    (tmp_path / "data" / "toy_char").mkdir(parents=True)
    ids[0].numpy().astype(np.uint16).tofile(tmp_path / "data" / "toy_char" / "val.bin")
    path = save(nanogpt, "out/ckpt.pt")
    assert "val.bin, and the checkpoint's best_val_loss gives 0.32" in load(path, IDS_ONLY).evidence[0]
    wrong = {"tokenizer": "none", "overrides": {"n_head": 1}}
    with pytest.raises(KvportError, match=r"not the model that was trained.*--ignore-setting best_val_loss"):
        load(path, LoadOptions(**wrong))
    load(path, LoadOptions(**wrong, ignore_setting=("best_val_loss",)))

    # With LoRA factors in the file, the stored loss is that of the merged model.
    layer, generator = "transformer.h.0.attn.c_attn", torch.Generator().manual_seed(0)
    down, up = torch.randn(2, 32, generator=generator), torch.randn(96, 2, generator=generator)
    nanogpt["model"][f"{layer}.weight"] -= up @ down
    nanogpt["model"] |= {f"{layer}.lora_A": down, f"{layer}.lora_B": up}
    path = save({**nanogpt, "lora_alpha": 2}, "out/tuned.pt")
    assert "best_val_loss gives 0.32" in load(path, IDS_ONLY).evidence[0]
    with pytest.raises(KvportError, match="not the model that was trained"):
        load(path, LoadOptions(tokenizer="none", overrides={"lora_alpha": 8}))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"overrides": {"n_heads": 2}}, {"overrides": {"n_heads": None, "n_head": 2}}),
        ({"overrides": {"colour": 2}}, {"overrides": {"colour": None}}),
        ({"overrides": {"n_head": 5}}, {"overrides": {"n_head": "N"}}),
        ({"eos_token_id": (10_000,)}, {"eos_token_id": "N"}),
        ({"tokenizer": "missing_merges.txt"}, {"tokenizer": "TOKENIZER"}),
    ],
)
def test_a_wrong_flag_is_corrected_by_the_remedy(options, expected, cases):
    with pytest.raises(KvportError) as refusal:
        load(cases / "nanogpt-char", LoadOptions(**options))
    assert refusal.value.remedy.options == expected
