"""How a refusal ends: with the command that its remedy gives, or with nothing."""

import os

import pytest

from kvport_common.errors import Remedy
from kvport_exporter.api.next_command import next_command


@pytest.mark.skipif(os.name == "nt", reason="Windows has other quotes")
@pytest.mark.parametrize(
    ("options", "remedy", "expected"),
    [
        ({"standard_ops": True, "threads": None}, Remedy(context="N"), "'a b.pt' m.onnx --standard-ops --context N"),
        ({"overrides": {"a": 1}}, Remedy(overrides={"b": 2}), "'a b.pt' m.onnx --set a=1 --set b=2"),
        ({"ignore_key": "a*"}, Remedy(ignore_key=("b",)), "'a b.pt' m.onnx --ignore-key 'a*' --ignore-key b"),
        ({"overrides": {"n_haed": 2}}, Remedy(overrides={"n_haed": None, "n": 2}), "'a b.pt' m.onnx --set n=2"),
        ({"defaults": {"stop": ["a"]}}, Remedy(context=8), """'a b.pt' m.onnx --default 'stop=["a"]' --context 8"""),
        ({"overrides": {"a": "1"}}, Remedy(overrides={"b": "x"}), """'a b.pt' m.onnx --set 'a="1"' --set b=x"""),
        ({"qconfig": "q.json"}, Remedy(qconfig=None), "'a b.pt' m.onnx"),
        ({"model": "m.py:M", "overrides": {"a": 1}}, Remedy(script="t.py"), "'a b.pt' m.onnx --script t.py"),
        ({"script": "t.py", "script_args": "-x"}, Remedy(model="m.py:M"), "'a b.pt' m.onnx --model m.py:M"),
        ({"script_args": "-x 1"}, Remedy(source="C", script="t.py"), "C m.onnx --script t.py -- -x 1"),
        ({"script_args": ["-x"]}, Remedy(script_args=("--n=2",)), "'a b.pt' m.onnx -- -x --n=2"),
    ],
)
def test_a_remedy_changes_the_users_own_command(options, remedy, expected):
    assert next_command("a b.pt", "m.onnx", options, remedy) == f"kvport export {expected}"


def test_no_command_is_offered_that_would_be_refused_or_is_the_same():
    options = {"precision": "int4", "target_kl": 0.1}
    assert next_command("a.pt", "m.onnx", options, Remedy(precision="fp16")) is None
    assert next_command("a.pt", "m.onnx", options, Remedy(precision="int4")) is None
    assert next_command("a.pt", "m.onnx", options, Remedy(precision="fp16", target_kl=None)).endswith("fp16")
