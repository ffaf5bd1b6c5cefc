"""/v1/responses, and the less common fields of chat completions, judged by OpenAI's client and its types."""

import json

import numpy as np
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, completion_create_params
from openai.types.responses import Response, ResponseStreamEvent

from chats import STYLES, Script, chat_session
from kvport.server.bodies import ChatBody
from servers import served_toy

PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "tide", "description": "High water.", "parameters": PORT}
ASKED = [{"role": "user", "content": "When?"}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def call(name, **arguments):
    return f"<call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</call>"


@pytest.fixture(scope="module")
def script():
    return Script()


@pytest.fixture(scope="module")
def server(script):
    def scorer(tokens):
        return script(tokens) * (np.nan if script.prompt.count("Fail.") and len(tokens) % 4 == 0 else 1)

    with served_toy(chat_session(scorer, "qwen 3")) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return server.openai()


def respond(server, **fields):
    """Ask whole and streamed. Both must be valid by OpenAI's types, and have the same output."""
    whole = server.http.post("/v1/responses", json=fields)
    assert whole.status_code == 200, whole.text
    lines = server.http.post("/v1/responses", json=fields | {"stream": True}).text.splitlines()
    events = [EVENT.validate_json(line[6:]) for line in lines if line.startswith("data: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response, streamed = Response.model_validate_json(whole.text), events[-1].response
    assert streamed.output == [event.item for event in events if event.type == "response.output_item.done"]
    assert (
        "".join(event.delta for event in events if event.type == "response.output_text.delta") == response.output_text
    )
    outputs = [[item.model_dump(exclude={"id", "call_id"}) for item in own.output] for own in (response, streamed)]
    assert outputs[0] == outputs[1]
    return response


def test_text_has_the_prompt_and_the_usage_of_the_same_chat(server, client, script):
    script.say("At noon.")
    chat = client.chat.completions.create(model="m", messages=[{"role": "system", "content": "Be brief."}, *ASKED])
    prompt = script.prompt
    response = respond(server, instructions="Be brief.", input="When?")
    assert (response.output_text, response.status, script.prompt) == ("At noon.", "completed", prompt)
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 8)
    cut = respond(server, input="When?", max_output_tokens=2, top_logprobs=1)
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == ("At", "incomplete", "max_output_tokens")
    assert [entry.token for entry in cut.output[0].content[0].logprobs] == ["A", "t"]


def test_a_round_with_thinking_and_two_calls(server, client, script):
    tools = [{"type": "function", **TIDE, "strict": False}]
    script.say(f"<ponder>\nThe moon.\n</ponder>\n\nI look.\n{call('tide', port='Brest')}\n{call('tide', port='Cork')}")
    asked = respond(server, input=ASKED, tools=tools)
    thinking, message, *calls = asked.output
    assert (thinking.content[0].text, message.content[0].text) == ("The moon.", "I look.")
    assert [json.loads(one.arguments)["port"] for one in calls] == ["Brest", "Cork"]
    assert 0 < asked.usage.output_tokens_details.reasoning_tokens < asked.usage.output_tokens

    script.say("Soon.")
    results = [
        {"type": "function_call_output", "call_id": one.call_id, "output": f"At {n}."} for n, one in enumerate(calls)
    ]
    with client.responses.stream(model="m", input=[*ASKED, *asked.output, *results[::-1]], tools=tools) as stream:
        assert stream.get_final_response().output_text == "Soon."
    assert script.prompt.count("<|turn|>assistant") == 2
    places = [script.prompt.index(text) for text in ("High water.", "I look.", "Brest", "Cork", "At 0.", "At 1.")]
    assert places == sorted(places)


def test_a_structured_answer(client, script):
    class Tide(pydantic.BaseModel):
        hour: int

    script.say('{"hour": 12}, I think.')
    assert client.responses.parse(model="m", input="When?", text_format=Tide).output_parsed == Tide(hour=12)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores nothing"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "text only"),
        ({"tools": [{"type": "web_search"}]}, "no tools of its own"),
        ({"background": True}, "background"),
        ({"input": []}, "Give the input"),
    ],
    ids=str,
)
def test_what_cannot_be_done_is_refused_with_its_cause(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.responses.create(model="m", **{"input": "When?"} | fields)


def test_a_failure_in_a_stream_is_its_last_event(client, script):
    script.say("At noon or so.")
    *_, last = client.responses.create(model="m", input="Fail.", stream=True)
    assert (last.type, "NaN" in last.response.error.message) == ("response.failed", True)


def test_chat_takes_every_field_of_openais_that_asks_for_nothing_impossible(server, script):
    fields = {
        "messages": [{"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}, *ASKED],
        "model": "m",
        "metadata": {"a": "b"},
        "modalities": ["text"],
        "prediction": {"type": "content", "content": "At"},
        "prompt_cache_options": {"mode": "implicit"},
        "prompt_cache_retention": "24h",
        "service_tier": "flex",
        "store": True,
    }
    impossible = {"audio", "moderation", "web_search_options"}
    theirs = completion_create_params.CompletionCreateParamsBase.__annotations__.keys()
    assert theirs <= fields.keys() | impossible | ChatBody.model_fields.keys()
    script.say("At noon.")
    assert server.http.post("/v1/chat/completions", json=fields | {"verbosity": "low"}).status_code == 200
    assert "No." in script.prompt


def test_the_effort_reaches_the_template():
    template = "{{ reasoning_effort }} {{ enable_thinking }} {{ messages[0].content }}"
    with served_toy(chat_session(script := Script("So."), template), max_tokens=1) as server:
        server.openai().chat.completions.create(model="m", messages=ASKED, reasoning_effort="none")
        assert script.prompt == "none False When?"
        server.openai().responses.create(model="m", input="When?", reasoning={"effort": "low", "summary": "auto"})
        assert script.prompt == "low True When?"


def test_no_effort_is_taken_by_a_template_with_levels_of_its_own():
    template = "{{ raise_exception('No such level') if reasoning_effort | default('low') != 'low' }}"
    with served_toy(chat_session(Script("So."), template + STYLES["no tools"])) as server:
        assert respond(server, input="When?", reasoning={"effort": "none"}).output_text == "So."


def test_thinking_that_is_cut_off_is_the_one_incomplete_item(server, script):
    script.say("<ponder>\nThe moon.")
    (item,) = respond(server, input="When?", max_output_tokens=12).output
    assert (item.type, item.status) == ("reasoning", "incomplete")


def chat(server, messages=ASKED, **fields):
    answer = server.http.post("/v1/chat/completions", json={"messages": messages, **fields})
    assert answer.status_code == 200, answer.text
    return ChatCompletion.model_validate_json(answer.text).choices[0]


def test_allowed_tools_are_the_only_ones_offered(server, script):
    tools = [{"type": "function", "function": own} for own in (TIDE, {"name": "clock"})]
    script.say(call("clock"))
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    assert chat(server, tools=tools, tool_choice=allowed).message.tool_calls[0].function.name == "clock"
    assert "High water." not in script.prompt


def test_a_round_in_the_older_form_of_functions(server, script):
    script.say(call("tide", port="Brest"))
    asked = chat(server, functions=[TIDE])
    assert (asked.finish_reason, asked.message.function_call.name) == ("function_call", "tide")
    result = {"role": "function", "name": "tide", "content": "At noon."}
    chat(server, [*ASKED, asked.message.model_dump(), result], functions=[TIDE])
    assert script.prompt.index("Brest") < script.prompt.index("<|turn|>tool\nAt noon.")


def test_a_round_with_a_custom_tool(server, script):
    script.say(call("sql", input="select 1"))
    asked = chat(server, tools=[{"type": "custom", "custom": {"name": "sql"}}]).message
    assert asked.tool_calls[0].custom.input == "select 1"
    assert respond(server, input=ASKED, tools=[{"type": "custom", "name": "sql"}]).output[0].input == "select 1"
    chat(server, [*ASKED, asked.model_dump(), {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "1"}])
    assert "select 1" in script.prompt
