"""Tool calls and reasoning, through OpenAI's client."""

import json

import jsonschema
import openai
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from chats import OVER, STYLES, Script, babbling, chat_session
from servers import served_toy

SCHEMA = {
    "$id": "urn:tool:tide",
    "type": "object",
    "properties": {
        "port": {"type": "string"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "days": {"$ref": "#/$defs/days"},
        "unit": {"type": "string", "enum": ["m", "ft"]},
    },
    "required": ["port", "code", "days"],
    "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 9}},
}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "High water.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
CALLS = [("tide", {"port": 'Saint-"Malo" }\né', "code": "12", "days": 3}), ("now", {})]
ASKED = [{"role": "user", "content": "When?"}]

pytestmark = pytest.mark.slow


def written(style, calls, content=""):
    """What the template writes for the calls, as transformers renders it."""
    if style == "no tools":
        return "\n".join(json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    form = json.dumps if style == "text arguments" else dict
    listed = [{"id": "abcdefghi", "function": {"name": name, "arguments": form(own)}} for name, own in calls]
    message = {"role": "assistant", "content": content, "tool_calls": listed}
    text = render_jinja_template([[message, *ASKED]], chat_template=STYLES[style])[0][0]
    return text.removeprefix("<|turn|>assistant\n").partition("<|over|>")[0]


def ask(server, messages=ASKED, *, stream, **options):
    completions = server.openai().chat.completions
    if not stream:
        return completions.create(model="toy", messages=messages, **options).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in completions.create(model="toy", messages=messages, stream=True, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices


def calls_in(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


@pytest.mark.parametrize("style", STYLES)
def test_a_whole_round(style):
    calls = CALLS[:1] if style == "llama 3" else CALLS
    with served_toy(chat_session(script := Script(), style)) as server:
        for stream in (False, True):
            script.say(written(style, calls))
            (choice,) = ask(server, tools=TOOLS, stream=stream)
            assert (calls_in(choice), choice.finish_reason, choice.message.content) == (calls, "tool_calls", None)
            assert "High water." in script.prompt

            script.say("At noon.")
            ids = [call.id for call in choice.message.tool_calls]
            results = [{"role": "tool", "tool_call_id": one, "content": f"<|over|>{one}"} for one in ids]
            (choice,) = ask(server, [*ASKED, choice.message.model_dump(), *results], tools=TOOLS, stream=stream)
            assert (choice.message.content, choice.finish_reason, calls_in(choice)) == ("At noon.", "stop", [])
            assert len(set(ids)) == len(calls) and all(f"<|over|>{one}" in script.prompt for one in ids)
            assert script.prompt.count("<|over|>") - script.prompt_ids.count(OVER) == len(calls)
            assert "Malo" in script.prompt


@pytest.mark.parametrize("style", STYLES)
def test_a_call_that_must_come_fits_its_schema_whatever_the_model_would_write(style):
    with served_toy(chat_session(babbling, style)) as server:
        options = {"tools": TOOLS, "n": 4, "seed": 1, "stream": False}
        for choice in ask(server, tool_choice={"type": "function", "function": {"name": "tide"}}, **options):
            ((name, arguments),) = calls_in(choice)
            assert (name, choice.message.content) == ("tide", None)
            jsonschema.validate(arguments, SCHEMA)
        for choice in ask(server, tool_choice="required", **options):
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
            for name, arguments in calls_in(choice):
                jsonschema.validate(arguments, {"tide": SCHEMA, "now": {"const": {}}}[name])


@pytest.mark.parametrize("style", ["llama 3", "mistral"])
def test_ids_and_parallel_calls_from_elsewhere_are_fitted_to_the_template(style):
    calls = [{"id": f"call_{n}", "type": "function", "function": {"name": "now", "arguments": ""}} for n in (1, 2)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "noon"} for call in calls]
    with served_toy(chat_session(script := Script("So."), style)) as server:
        ask(server, [*ASKED, {"role": "assistant", "tool_calls": calls}, *results], tools=TOOLS[:1], stream=False)
    assert script.prompt.count('"now"') == script.prompt.count("noon") == 2


def test_the_choices_of_a_request():
    style = "qwen and hermes"
    with served_toy(chat_session(script := Script(text := written(style, CALLS, "I look.")), style)) as server:
        (choice,) = ask(server, tools=TOOLS, parallel_tool_calls=False, stream=True)
        assert (choice.message.content, calls_in(choice)) == ("I look.", CALLS[:1])
        (choice,) = ask(server, tools=TOOLS, tool_choice="none", stream=False)
        assert (choice.message.content, calls_in(choice), "High water." in script.prompt) == (text, [], False)
        (choice,) = ask(server, tools=TOOLS, max_tokens=30, stream=False)
        assert (choice.finish_reason, calls_in(choice), text.startswith(choice.message.content)) == ("length", [], True)

        shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "array", "maxItems": 0}}}
        assert calls_in(ask(server, tools=TOOLS, response_format=shape, stream=False, seed=0, logit_bias={91: -99})[0])
        script.say("[]")
        assert ask(server, tools=TOOLS, response_format=shape, stream=False)[0].message.content == "[]"

        with pytest.raises(openai.BadRequestError, match="does not have"):
            ask(server, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "x"}}, stream=False)
        unusable = {"name": "f", "parameters": {"properties": {"word": {"pattern": "(?!a)"}}}}
        with pytest.raises(openai.BadRequestError, match=r"tool f .* \(\?!a\) of word"):
            ask(server, tools=[{"type": "function", "function": unusable}], tool_choice="required", stream=False)


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_the_templates_switches(stream):
    def answer(server, switches, **options):
        message = ask(server, stream=stream, extra_body={"chat_template_kwargs": switches} | options)[0].message
        return getattr(message, "reasoning_content", None), message.content

    script = Script(text := "<ponder>\nThe <b>moon</b>.\n</ponder>\n\nAt noon.")
    with served_toy(chat_session(script, "qwen 3"), defaults={"chat_template_kwargs": {"ponder": False}}) as server:
        assert answer(server, {"other": 1}) == (None, text)
        assert script.prompt.endswith("</ponder>\n\n")
    with served_toy(chat_session(script, "qwen 3"), reasoning=True) as server:
        assert answer(server, {}) == ("The <b>moon</b>.", "At noon.")
        script.say(text.removeprefix("<ponder>\n"))
        assert answer(server, {"ponder": True}) == ("The <b>moon</b>.", "At noon.")
        assert answer(server, {"ponder": True}, choices=["Soon."]) == ("The <b>moon</b>.", "Soon.")
    with served_toy(chat_session(script, "qwen 3")) as server:
        assert answer(server, {"ponder": True}, choices=["Soon."]) == (None, "Soon.")
        assert "<ponder>\n</ponder>\n\nSoon" in script.prompt
        assert answer(server, {"ponder": True}) == (None, text)
        assert answer(server, {"ponder": True}, separate_reasoning=True) == ("The <b>moon</b>.", "At noon.")
