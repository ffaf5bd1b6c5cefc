"""Whose settings win: the request's, then the operator's, then the file's."""

from kvport.server.limits import Limits
from kvport.server.service import Service
from toy import ToyEngines, toy_session


def settings_of(file, operator, request):
    return Service("toy", ToyEngines(toy_session(defaults=file)), Limits(), operator).settings(request, {})


def test_the_operators_constraint_replaces_the_files_of_another_kind():
    settings = settings_of({"choices": ["yes", "no"]}, {"regex": "a+"}, {})
    assert (settings.choices, settings.regex) == (None, "a+")


def test_the_template_switches_of_all_three_add_up():
    layers = ({"chat_template_kwargs": own} for own in ({"a": 1, "b": 1}, {"b": 2, "c": 2}, {"c": 3}))
    assert settings_of(*layers).chat_template_kwargs == {"a": 1, "b": 2, "c": 3}
