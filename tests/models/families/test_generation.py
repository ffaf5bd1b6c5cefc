"""A generation config's settings are applied, or named."""

import json

import pytest
import torch

import kvport
from kvport_common.errors import KvportError
from kvport_exporter import export
from kvport_models import LoadOptions, load
from tiny_transformers import tiny_model

PROMPT = [5, 9, 9, 9]


@pytest.mark.slow
def test_greedy_tokens_are_those_of_generate(tmp_path):
    (model := tiny_model("llama")).save_pretrained(tmp_path)

    def generated(**config):
        return model.generate(torch.tensor([PROMPT]), max_new_tokens=20, **config)[0, len(PROMPT) :].tolist()

    config = {"do_sample": False, "eos_token_id": 95}
    for name, make in {
        "suppress_tokens": lambda ids: ids[:1],
        "bad_words_ids": lambda ids: [ids[1:3], [95]],
        "no_repeat_ngram_size": lambda ids: 1,
        "eos_token_id": lambda ids: ids[4],
        "min_new_tokens": lambda ids: 12,
    }.items():
        before = generated(**config)
        config[name] = make(before)
        assert generated(**config) != before or name == "no_repeat_ngram_size"
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    export(tmp_path, tmp_path / "model.onnx")
    found = kvport.load(tmp_path / "model.onnx").generate(PROMPT, max_new_tokens=20).token_ids
    assert list(found) == [token for token in generated(**config) if token != config["eos_token_id"]]


def test_other_settings_are_named(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    config = {"num_beams": 4, "length_penalty": 1.0, "forced_bos_token_id": 0, "use_cache": True, "top_p": 0.5}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    assert load(tmp_path).notes[0].endswith("not applied: num_beams=4, forced_bos_token_id=0.")


@pytest.mark.parametrize(
    ("config", "defaults", "ends"),
    [
        ({"temperature": 0, "top_k": -1, "eos_token_id": "2"}, {"temperature": 0}, [2]),
        ({"do_sample": "false", "eos_token_id": [2.0, 7]}, {"temperature": 0, "top_k": 50}, [2, 7]),
        ({"top_p": 0, "top_k": 0, "stop_strings": ["END"]}, {"top_p": 0, "stop": ["END"]}, [1]),
    ],
)
def test_settings_as_people_type_them(config, defaults, ends, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps(config), "utf-8-sig")
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text("utf-8"), "utf-8-sig")
    loaded = load(tmp_path, LoadOptions(tokenizer="none"))
    assert (loaded.defaults, loaded.vocabulary.eos_ids) == (defaults | {"overflow": "stop"}, ends)


@pytest.mark.parametrize("typed", ["</s>", 2.5, [2, None]])
def test_an_end_token_that_is_no_id_is_refused(typed, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": typed}))
    with pytest.raises(KvportError, match="give eos_token_id as"):
        load(tmp_path)
