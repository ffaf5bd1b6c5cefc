"""Checking the sampling settings, and merging them with a file's defaults."""

import json
import subprocess
import sys

import pytest

from kvport import KvportError, Settings
from kvport.server.bodies import SimpleBody
from kvport.settings import file_defaults


def test_given_values_beat_the_files_defaults_and_none_means_unset():
    settings = Settings.resolve({"temperature": 0.8, "top_k": 200, "from_the_future": 1}, temperature=None, top_k=0)
    assert (settings.temperature, settings.top_k, settings.top_p) == (0.8, 0, 1.0)


def test_one_stop_string_is_not_split_into_characters():
    assert Settings.resolve({}, stop="END").stop == ("END",)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "hot"),
        ("top_p", 2),
        ("top_k", -1),
        ("top_k", 1.5),
        ("top_k", True),
        ("min_p", 1.1),
        ("repetition_penalty", 0),
        ("presence_penalty", 3),
        ("max_new_tokens", -1),
        ("seed", -1),
        ("stop", [""]),
        ("stop", ["x"] * 65),
        ("overflow", "wrap"),
        ("json_schema", "object"),
    ],
)
def test_nonsense_is_refused_by_name(name, value):
    with pytest.raises(KvportError, match=f"^{name} cannot be"):
        Settings.resolve({}, **{name: value})


def test_a_misspelt_name_gets_the_right_one():
    with pytest.raises(KvportError, match="Did you mean temperature"):
        Settings.resolve({}, temprature=None)


def test_importing_the_package_leaves_onnx_runtime_unloaded():
    code = "import sys, kvport; kvport.Settings, kvport.Result; print('onnxruntime' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_a_request_and_a_file_take_the_settings_that_are_theirs_to_set():
    values = Settings(seed=1, json_schema={}, logit_bias={1: 2}, bad_words_ids=[[1, 2]], stop="a").model_dump(
        mode="json"
    )
    sent = {name: value for name, value in values.items() if name not in ("max_new_tokens", "overflow")}
    body = SimpleBody.model_validate_json(json.dumps({"prompt": ""} | sent))
    assert Settings.resolve({}, **body.settings()).model_dump(mode="json") == values
    stored = {name: value for name, value in values.items() if name not in ("seed", "json_schema")}
    assert file_defaults({"top_k": 5, "regex": "a"}, stored) == {k: v for k, v in stored.items() if v is not None}
    with pytest.raises(KvportError, match="belongs to one request"):
        file_defaults({}, {"seed": 1})


def test_settings_can_be_a_key():
    assert len({Settings(seed=1), Settings(seed=1), Settings(seed=1, logit_bias={1: 2})}) == 2
