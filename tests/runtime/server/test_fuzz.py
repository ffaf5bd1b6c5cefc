"""Damaged and extreme request bodies, against a server process whose memory is capped."""

import copy
import json
import random
import sys

import psutil
import pytest

from servers import served, wait_until

SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "enum": ["a"]}}, "required": ["port"]}
FUNCTION = {"name": "tide", "description": "High water.", "parameters": SCHEMA, "strict": True}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": '{"port": "a"}'}}
MESSAGES = [
    {"role": "developer", "content": [{"type": "text", "text": "A"}]},
    {"role": "user", "content": "B", "name": "b"},
    {"role": "assistant", "content": "C", "reasoning": "D", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "E"},
]
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "A"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "B"}]},
    {"type": "function_call", "call_id": "a", **CALL["function"]},
    {"type": "function_call_output", "call_id": "a", "output": "C"},
]
SAMPLING = {"seed": 1, "top_k": 3, "stop": ["x"], "logit_bias": {"5": 1}, "bad_words_ids": [[1, 2]], "user": "u"}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TOOL]}}
CUSTOM = {"type": "custom", "name": "sql", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
BODIES = [
    ("/", {"prompt": "a", "regex": "a+", "temperature": 1, "min_tokens": 1, "no_repeat_ngram_size": 2} | SAMPLING),
    ("/v1/completions", {"prompt": [[5, 6], [7]], "n": 2, "echo": True, "logprobs": 2, "stream": True} | SAMPLING),
    ("/v1/chat/completions", {"messages": MESSAGES, "tools": [TOOL], "tool_choice": ALLOWED, "logprobs": True}),
    ("/v1/chat/completions", {"messages": MESSAGES[:2], "functions": [FUNCTION], "function_call": {"name": "tide"}}),
    ("/v1/chat/completions", {"messages": MESSAGES[1:2], "json_schema": SCHEMA, "chat_template_kwargs": {"a": 1}}),
    ("/v1/responses", {"input": ITEMS, "tools": [{"type": "function", **FUNCTION}, CUSTOM], "stream": True}),
    ("/v1/responses", {"input": "a", "text": {"format": {"type": "json_schema", "schema": SCHEMA}}, "metadata": {}}),
    ("/tokenize", {"messages": MESSAGES, "tools": [TOOL], "return_token_strs": True}),
    ("/detokenize", {"tokens": [5, 6]}),
]
ODD = [
    *(None, True, 0, -1, 1 << 31, 1 << 70, 10**400, 0.5, 1e308, float("nan"), float("inf")),
    *("", " ", "\0", "é🙂", "{{ 1 }}", "custom", "tool", "a " * 20_000),
    *([], [None], [[]], [1, "a"], [0] * 20_000, {}, {"": {}}, {"type": []}, {"$ref": "#"}, {"name": {}}),
    json.loads("[" * 190 + "]" * 190),
    json.loads('{"a":' * 190 + "1" + "}" * 190),
]


def places(value):
    """Every container in a body, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def damaged(chance):
    path, body = chance.choice(BODIES)
    body = json.loads(json.dumps(body))
    found = list(places(body))
    for container, key in chance.sample(found, chance.choice([1, 1, 2])):
        other, other_key = chance.choice(found)
        match chance.randrange(5):
            case 0 if isinstance(container, dict):
                container[chance.choice(["type", "content", "function", "custom", "x"])] = container[key]
            case 1:
                container[key] = copy.deepcopy(other[other_key])
            case _:
                container[key] = chance.choice(ODD)
    data = json.dumps(body).encode()
    return path, data[: chance.randrange(len(data))] if chance.random() < 0.03 else data


def fuzz(server, seeds):
    """Gives each request's status. Any other than 200 and 400 fails, as does an error in a stream."""
    statuses = []
    for seed in seeds:
        path, data = damaged(random.Random(seed))
        answer = server.http.post(path, content=data)
        assert answer.status_code in (200, 400) and "server_error" not in answer.text, (seed, path, data[:2000])
        statuses.append(answer.status_code)
    return statuses


@pytest.fixture(scope="module")
def server(chat_model, tmp_path_factory):
    with served(chat_model, tmp_path_factory.mktemp("fuzz") / "log", "--max-tokens-limit", "3") as server:
        process = psutil.Process(server.process.pid)
        if sys.platform == "linux":
            process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + (768 << 20),) * 2)
        yield server


def test_no_body_fails_the_server(server):
    assert {server.http.post(path, json=body).status_code for path, body in BODIES} == {200}
    statuses = fuzz(server, range(400))
    assert min(statuses.count(200), statuses.count(400)) > 50
    wait_until(lambda: server.places() == 0)


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        (
            "/v1/completions",
            {"prompt": ["a"] * 16, "n": 16, "bad_words_ids": [[n % 99, n // 99, 1] for n in range(9000)]},
            "choices",
        ),
        ("/v1/completions", {"prompt": "a", "bad_words_ids": [[1] * 64] * 4097}, "limit of 262,144 tokens"),
        ("/v1/completions", {"prompt": [[5] * 900] * 4, "n": 16, "echo": True, "logprobs": 20}, "limit is 524,288"),
        ("/v1/completions", {"prompt": "a", "suppress_tokens": [None] * 150_000}, "suppress_tokens.0"),
        ("/v1/chat/completions", {"messages": MESSAGES[1:2] * 5000}, "Shorten it"),
    ],
    ids=["banned words", "too many banned words", "scores", "wrong items", "messages"],
)
def test_large_requests_are_answered_or_refused_within_the_cap(server, path, body, said):
    assert said in server.http.post(path, content=json.dumps(body, separators=(",", ":"))).text
