"""How the service prepares a request: whose settings win, and whose work it may reuse."""

from kvport.server.limits import Limits
from kvport.server.service import Service
from kvport.text.constraints import limits
from servers import served_toy
from toy import ToyEngines, toy_session


def settings_of(file, operator, request):
    return Service("toy", ToyEngines(toy_session(defaults=file)), Limits(), operator).settings(request, {})


def test_the_operators_constraint_replaces_the_files_of_another_kind():
    settings = settings_of({"choices": ["yes", "no"]}, {"regex": "a+"}, {})
    assert (settings.choices, settings.regex) == (None, "a+")


def test_the_template_switches_of_all_three_add_up():
    layers = ({"chat_template_kwargs": own} for own in ({"a": 1, "b": 1}, {"b": 2, "c": 2}, {"c": 3}))
    assert settings_of(*layers).chat_template_kwargs == {"a": 1, "b": 2, "c": 3}


def test_a_grammars_trial_is_spared_only_for_the_client_that_passed_it(monkeypatch):
    trials, counts = [], []
    monkeypatch.setattr(limits, "_compiles_in_a_child", lambda lark: trials.append(lark) or True)
    body = {"prompt": "a", "max_tokens": 1, "json_schema": {"allOf": [{"type": "boolean"}]}}
    with served_toy(toy_session()) as server:
        for user in ("ann", "ann", "bob"):
            server.http.post("/v1/completions", json=body | {"user": user}).raise_for_status()
            counts.append(len(trials))
    assert counts == [1, 1, 2]
