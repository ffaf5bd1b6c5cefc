"""Refusals, hang-ups and failures, on a toy model that a test can hold still or break."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from kvport.server.bodies import ChatBody
from kvport.server.limits import BODY_BYTES
from kvport.server.replies import Reply
from servers import TEMPLATE, served_toy, wait_until
from toy import chaotic, plain_greedy, reciting, toy_session

HELLO = [{"role": "user", "content": "hello"}]
GENERATING = {"/": {"prompt": "a"}, "/v1/completions": {"prompt": "a"}, "/v1/chat/completions": {"messages": HELLO}}
GENERATING["/v1/responses"] = {"input": HELLO}


@pytest.fixture(scope="module")
def server():
    def scorer(tokens):
        return chaotic(tokens) * (np.nan if tokens[0] == ord("!") and len(tokens) > 3 else 1)

    with served_toy(toy_session(scorer, context_length=100, chat_template=TEMPLATE), max_tokens=50) as server:
        yield server


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [999]}, "out of range"),
        ({"prompt": ""}, "empty"),
        ({"prompt": "a" * 101}, "101 tokens"),
        ({"prompt": "a" * 900_000}, "more than"),
        ({"prompt": ["a"] * 129, "n": 2}, "256 choices"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"n": 17}, "n"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 10**400, "top_p": 2}, "top_p"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {"5": 101}}, "logit_bias"),
        ({"logit_bias": {"256": 1}}, "out of range"),
        ({"regex": "("}, "unclosed group"),
        ({"regex": "a", "choices": ["a"]}, "not both"),
        ({"best_of": 3}, "best_of"),
        ({"suffix": "x"}, "suffix"),
        ({"mirostat": 2}, "mirostat"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"json_schema": {"type": "nonsense"}}, "schema"),
    ],
    ids=lambda value: str(value)[:40],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_completion_is_a_400_that_names_the_cause(server, fields, named, stream):
    response = server.http.post("/v1/completions", content=json.dumps({"prompt": "a", "stream": stream} | fields))
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert set(error) == {"message", "type", "param", "code"}
    assert named in error["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": []},
        {"messages": [{"role": "tool", "content": "x"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
        {"tools": [{"type": "web_search"}]},
        {"tools": [{"type": "function", "function": {"name": "f"}}] * 2},
        {"chat_template_kwargs": {"messages": []}},
        {"tool_choice": "required"},
        {"top_logprobs": 2},
        {"web_search_options": {"search_context_size": "low"}},
    ],
    ids=str,
)
def test_chat_refuses_what_it_cannot_honour(server, fields):
    assert server.http.post("/v1/chat/completions", json={"messages": HELLO} | fields).status_code == 400


def test_neutral_values_of_unsupported_parameters_pass(server):
    neutral = {"logit_bias": {}, "best_of": 1, "suffix": None, "echo": False, "user": "me", "seed": -1, "stop": None}
    assert server.http.post("/v1/completions", json={"prompt": "a"} | neutral).status_code == 200


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe", b'{"prompt": "\\ud800"}', b'{"json_schema":' * 50_000], ids=lambda b: b[:20]
)
def test_a_malformed_body_is_a_400_in_each_routes_shape(server, body):
    simple, completion = (server.http.post(path, content=body) for path in ("/", "/v1/completions"))
    assert (simple.status_code, simple.json()["status"], completion.status_code) == (400, "error", 400)
    assert simple.json()["error"] == completion.json()["error"]["message"]


def test_an_oversized_body_is_refused_before_it_arrives_or_as_it_grows(server):
    with server.begin("/", b"{", length=1 << 40) as connection:
        assert b" 413 " in connection.recv(100)
    assert server.http.post("/", content=iter([b" " * BODY_BYTES, b"{}"])).status_code == 413


def test_unknown_routes_and_methods_get_json(server):
    assert server.http.get("/v1/embeddings").json()["error"]["message"].startswith("Not Found")
    assert server.http.get("/v1/completions").status_code == 405


def test_the_token_limit_and_the_context_cap_an_answer(server):
    for prompt, count in (("a", 50), ("a" * 80, 20)):
        answer = server.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 8000}).json()
        assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (count, "length")
    assert len(server.http.post("/", json={"prompt": "a", "temperature": 0}).json()["output"]) == 51


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # Said of /v1/completions.
def test_a_failing_request_is_reported_and_harms_no_other(server):
    def ask(prompt):
        return server.http.post("/", json={"prompt": prompt, "temperature": 0})

    with ThreadPoolExecutor(4) as pool:
        good, bad, *_ = pool.map(ask, "a!b!")
    assert good.json()["output"].encode() == b"a" + bytes(plain_greedy(chaotic, b"a", 50))
    assert (bad.status_code, "NaN" in bad.json()["error"]) == (500, True)
    with pytest.raises(openai.APIError, match="NaN"):
        list(server.openai().completions.create(model="toy", prompt="!", n=3, stream=True))
    wait_until(lambda: server.places() == 0)


def test_a_full_queue_is_a_503_while_health_answers_and_hang_ups_free_their_places():
    gate = threading.Semaphore(0)

    def scorer(tokens):
        gate.acquire(timeout=60)
        return chaotic(tokens)

    with served_toy(toy_session(scorer), batch_size=2, queue=1) as server:
        bodies = [json.dumps({"prompt": "a", "max_tokens": 2000, "stream": stream}) for stream in (True, False, True)]
        connections = [server.begin("/v1/completions", body.encode()) for body in bodies]
        wait_until(lambda: server.places() == 3)
        refused = server.http.post("/", json={"prompt": "a"})
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert server.http.get("/health").json() == {"status": "ok", "model": "toy"}
        for connection in connections:
            connection.close()
        wait_until(lambda: gate.release() or server.places() == 0)
        assert server.metric("kvport_generated_tokens_total") < 200
        gate.release(10)
        assert server.http.post("/", json={"prompt": "a", "max_tokens": 1}).status_code == 200


def test_a_prompt_that_is_cut_says_so_on_every_route():
    long, session = "a" * 40, toy_session(context_length=30, chat_template=TEMPLATE)
    bodies = {"/v1/chat/completions": {"messages": [HELLO[0] | {"content": long}]}, "/v1/responses": {"input": long}}
    with served_toy(session, defaults={"overflow": "slide"}, max_tokens=2) as server:
        assert "notice" not in server.http.post("/", json={"prompt": "a"}).json()
        assert "10 of its 40 tokens were dropped" in server.http.post("/", json={"prompt": long}).json()["notice"]
        for path, body in (bodies | {"/v1/completions": {"prompt": long}}).items():
            for stream in (False, True):
                assert server.http.post(path, json=body | {"stream": stream}).text.count("were dropped") == 1


def test_the_key_guards_every_route_that_generates():
    with served_toy(toy_session(chat_template=TEMPLATE), api_key="secret", max_tokens=2) as server:
        for path, body in GENERATING.items():
            for header, status in ((b"", 401), (b"Bearer s\xe9cret", 401), (b"secret", 401), (b"bearer secret", 200)):
                assert server.http.post(path, json=body, headers={"Authorization": header}).status_code == status
        assert server.http.get("/health").status_code == 200


def test_characters_that_span_tokens_arrive_whole_and_with_their_bytes():
    text, short = "é🙂\u2028\n\ndata: x", [{"role": "user", "content": "x"}]
    with served_toy(toy_session(reciting(text), eos_ids=[0], chat_template="{{ messages[0].content }}")) as server:
        chunks = list(server.openai().chat.completions.create(model="", messages=short, stream=True, logprobs=True))
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == text
    assert b"".join(bytes(entry.bytes) for choice in choices for entry in choice.logprobs.content) == text.encode()
    assert choices[-1].finish_reason == "stop"


@pytest.mark.parametrize(
    "fields",
    [
        dict.fromkeys(ChatBody.model_fields.keys() - {"messages", "seed"}),
        {"messages": [HELLO[0] | {"type": "message", "name": None, "cache_control": {"type": "ephemeral"}}]},
        {"stop": "", "top_k": -1},
        {"stop": [""], "logit_bias": {}, "tools": []},
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": None}}], "tool_choice": "none"},
        {"extra_body": {}, "reasoning_effort": None, "length_penalty": 1.0, "functions": [], "cache_prompt": True},
        {"stream_options": {"include_obfuscation": True}, "response_format": {"type": "text"}, "modalities": ["text"]},
    ],
    ids=lambda fields: str(sorted(fields))[:40],
)
def test_what_clients_send_by_habit_changes_nothing(server, fields):
    request = {"messages": HELLO, "seed": 1}
    expected, answer = (server.http.post("/v1/chat/completions", json=request | more).json() for more in ({}, fields))
    assert answer.get("choices") == expected["choices"], answer


def test_a_message_without_content_and_many_prompts(server):
    messages = [*HELLO, {"role": "assistant", "content": None, "parsed": None, "annotations": []}, *HELLO]
    assert server.http.post("/v1/chat/completions", json={"messages": messages}).status_code == 200
    answer = server.http.post("/v1/completions", json={"prompt": ["a"] * 64, "max_tokens": 2, "logprobs": False})
    assert [choice["index"] for choice in answer.json()["choices"]] == list(range(64))


def test_only_the_named_origins_may_read_answers(server):
    def allowed(server, origin):
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        answers = (
            server.http.options("/v1/completions", headers={"Origin": origin, **asking}),
            server.http.post("/v1/completions", headers={"Origin": origin}, json={}),
        )
        return [answer.headers.get("access-control-allow-origin") for answer in answers]

    with served_toy(toy_session(), api_key="secret", origins=["http://app.test"]) as open_server:
        assert allowed(open_server, "http://app.test") == ["http://app.test"] * 2
        assert allowed(open_server, "http://other.test") == allowed(server, "http://app.test") == [None, None]


def test_a_large_reply_is_built_while_other_requests_go_on(server, monkeypatch):
    building, gate, whole = threading.Event(), threading.Event(), Reply._whole

    def held(self, choices):
        if len(choices) > 1:
            building.set()
            assert gate.wait(20)
        return whole(self, choices)

    monkeypatch.setattr(Reply, "_whole", held)
    with ThreadPoolExecutor() as pool:
        large = pool.submit(server.http.post, "/v1/completions", json={"prompt": "a", "n": 4, "logprobs": 20})
        assert building.wait(20)
        assert server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).status_code == 200
        gate.set()
        assert len(large.result().json()["choices"]) == 4


def test_answers_whose_log_probabilities_would_fill_the_memory_are_refused_first():
    with served_toy(toy_session()) as server:
        body = {"prompt": ["a"] * 16, "n": 16, "max_tokens": 4096, "logprobs": 20}
        assert "limit is 2,097,152" in server.http.post("/v1/completions", json=body).json()["error"]["message"]
