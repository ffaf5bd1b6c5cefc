"""A real server process, driven by OpenAI's client and judged by transformers."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import openai
import pytest
import torch
import transformers
from click.testing import CliRunner

from kvport.format.model_file import open_model_file
from kvport.format.sealing import seal
from kvport_cli import main
from servers import served, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # Said of /v1/completions.

PROMPT = "The pilot paints"
MESSAGES = [{"role": "system", "content": "The heron"}, {"role": "user", "content": "The baker"}]


@pytest.fixture(scope="module")
def server(chat_model, tmp_path_factory):
    with served(chat_model, tmp_path_factory.mktemp("serve") / "log") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return server.openai()


class Original:
    def __init__(self, folder):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def greedy(self, ids, count, **options):
        output = self.model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=count, **options)
        return self.tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)

    def complete(self, prompt, count, **options):
        return self.greedy(self.tokenizer.encode(prompt), count, **options)


@pytest.fixture(scope="module")
def original(chat_folder):
    return Original(chat_folder)


def complete(client, prompt=PROMPT, **options):
    return client.completions.create(model="tiny", prompt=prompt, **{"max_tokens": 20, "temperature": 0} | options)


def chat(client, messages=MESSAGES, **options):
    options = {"max_completion_tokens": 20, "temperature": 0} | options
    return client.chat.completions.create(model="tiny", messages=messages, **options)


def test_the_simple_routes(server, original):
    assert server.http.get("/health").json() == {"status": "ok", "model": "tiny"}
    assert set(server.http.get("/").json()) == {"model", "usage"}
    answer = server.http.post("/", json={"prompt": PROMPT, "max_tokens": 20, "temperature": 0})
    assert answer.json() == {"output": PROMPT + original.complete(PROMPT, 20), "status": "ok"}


def test_models(client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_a_completion_is_the_originals(client, original):
    answer, ids = complete(client), original.tokenizer.encode(PROMPT)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (original.complete(PROMPT, 20), "length")
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (len(ids), len(ids) + 20)
    assert complete(client, ids, echo=True).choices[0].text == PROMPT + answer.choices[0].text


def test_several_prompts_with_several_choices_come_in_order(client, original):
    answer = complete(client, ["The baker", PROMPT], n=2)
    expected = [original.complete(prompt, 20) for prompt in ("The baker", PROMPT) for _ in range(2)]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))


def test_a_chat_is_the_originals_and_its_next_turn_reuses_the_cache(client, original):
    ids = original.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    answer = chat(client)
    message = answer.choices[0].message
    assert (message.role, message.content, answer.usage.prompt_tokens) == (
        "assistant",
        original.greedy(ids, 20),
        len(ids),
    )
    later = chat(
        client, [*MESSAGES, message.model_dump(), {"role": "user", "content": [{"type": "text", "text": "A"}]}]
    )
    assert later.usage.prompt_tokens_details.cached_tokens >= len(ids) - 3


def test_stop_seed_and_penalties(client, original):
    stopped = complete(client, stop=["never", "bridge"]).choices[0]
    assert (stopped.text, stopped.finish_reason) == (original.complete(PROMPT, 20).partition("bridge")[0], "stop")
    first, again, other = ([c.text for c in complete(client, temperature=2, seed=s, n=3).choices] for s in (1, 1, 2))
    assert first == again
    assert len({*first, *other}) == 6
    penalized = complete(client, max_tokens=40, extra_body={"repetition_penalty": 3}).choices[0].text
    assert penalized == original.complete(PROMPT, 40, repetition_penalty=3.0) != original.complete(PROMPT, 40)
    assert complete(client, max_tokens=60, frequency_penalty=2).choices[0].text != original.complete(PROMPT, 60)


def test_logprobs_are_the_originals(client, original):
    ids = original.tokenizer.encode(PROMPT)
    best = original.model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(3)
    expected = {original.tokenizer.decode(token): value.item() for value, token in zip(*best, strict=True)}
    choice = complete(client, logprobs=3).choices[0]
    logprobs = choice.logprobs
    assert logprobs.top_logprobs[0] == pytest.approx(expected, abs=1e-3)
    assert logprobs.token_logprobs[0] == pytest.approx(best.values[0].item(), abs=1e-3)
    assert "".join(logprobs.tokens) == choice.text
    for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
        assert (PROMPT + choice.text).startswith(token, offset)


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "seed": 4, "n": 3, "stop": "the n"}], ids=str)
def test_streamed_equals_unstreamed(client, options):
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    for ask, scores, text, tokens in (
        (complete, {"logprobs": 2}, lambda c: c.text, lambda c: c.logprobs.tokens),
        (
            chat,
            {"logprobs": True, "top_logprobs": 2},
            lambda c: (getattr(c, "delta", None) or c.message).content,
            lambda c: [(entry.token, [top.token for top in entry.top_logprobs]) for entry in c.logprobs.content],
        ),
    ):
        whole = ask(client, **options, **scores)
        *chunks, last = ask(client, **options, **scores, **streaming)
        assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
        for choice in whole.choices:
            parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
            assert "".join(map(text, parts)) == text(choice)
            assert [token for part in parts for token in tokens(part)] == tokens(choice)
            assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]


def test_response_format(client):
    properties = {"who": {"enum": ["pilot", "heron"]}, "sure": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": ["who", "sure"], "additionalProperties": False}
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}
    for choice in chat(client, response_format=shape, max_completion_tokens=99, temperature=1, n=4, seed=0).choices:
        jsonschema.validate(json.loads(choice.message.content), schema)
    assert chat(client, response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


def test_errors_reach_the_client_as_openais(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(client, [5] * 1025)
    assert refusal.value.code == "context_length_exceeded"


def test_sixteen_clients_at_once_get_what_each_gets_alone(client, original):
    story = PROMPT + original.complete(PROMPT, 200)

    def ask(number):
        return complete(client, story[number % 3 * 4 : 20 + number * 25], max_tokens=30 + number * 4).choices[0].text

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, range(16)))
    assert together == [ask(number) for number in range(16)]


def test_metrics_count_requests_and_tokens(server, client):
    names = ("kvport_generated_tokens_total", "kvport_first_token_seconds_count")
    before = [server.metric(name) for name in names]
    complete(client, n=2, max_tokens=7)
    assert [server.metric(name) for name in names] == [before[0] + 14, before[1] + 2]
    assert 'kvport_requests_total{route="/v1/completions",status="200"}' in server.http.get("/metrics").text


def test_a_model_without_a_cache_is_served_with_a_key_from_the_environment(exported, tmp_path):
    case = json.loads((Path(__file__).parents[2] / "data/checkpoints/cognet-char/case.json").read_text("utf-8"))
    with served(exported("cognet-char"), tmp_path / "log", env=os.environ | {"KVPORT_API_KEY": "secret"}) as server:
        with pytest.raises(openai.AuthenticationError):
            complete(server.openai("wrong"))
        count = len(case["greedy_text"]) - len(case["prompt"])
        answer = complete(server.openai("secret"), case["prompt"], max_tokens=count, echo=True, n=2)
        assert [choice.text for choice in answer.choices] == [case["greedy_text"]] * 2
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            chat(server.openai("secret"))


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM to handle")
def test_sigterm_finishes_what_is_running(chat_model, tmp_path):
    with served(chat_model, tmp_path / "log", "--overflow", "slide", "--ignore-eos", "--batch-size", "1") as server:
        options = {"max_tokens": 400, "n": 4, "stream": True, "stream_options": {"include_usage": True}}
        stream = complete(server.openai(), temperature=2, **options)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 1600
        wait_until(lambda: server.process.poll() is not None)
        assert server.process.returncode == 0


@pytest.mark.parametrize(
    ("flags", "message"), [([], "port is already in use"), (["--top-p", "2"], "top_p"), (["--api-key", ""], "API key")]
)
def test_it_does_not_start_on_a_mistake(server, chat_model, flags, message):
    port = server.url.rpartition(":")[2]
    command = [sys.executable, "-m", "kvport", "serve", chat_model, "--port", port, *flags]
    failure = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (failure.returncode, message in failure.stderr, "Traceback" in failure.stderr) == (1, True, False)


def test_it_does_not_listen_when_the_self_test_fails(chat_model, tmp_path):
    data = bytearray(chat_model.read_bytes())
    file = open_model_file(chat_model)
    start, last = file.graph_end, file.manifest.weights[-1]
    data[start + 1000 : start + 50_000] = bytes(49_000)
    (tmp_path / "damaged.onnx").write_bytes(data)
    seal(tmp_path / "damaged.onnx", start, last.offset + last.length, file.manifest)  # So that its checksums are right.
    command = [sys.executable, "-m", "kvport", "serve", tmp_path / "damaged.onnx", "--port", "0"]
    failure = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (failure.returncode, "self-test" in failure.stderr) == (1, True), failure.stderr


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_the_original_does(client, original, max_tokens):
    prompts = [PROMPT + original.complete(PROMPT, 300), "The"]
    complete(client, prompts[0])  # A cache of it must not stand in for its scores.
    options = {"echo": True, "logprobs": 2, "max_tokens": max_tokens}
    for prompt, choice in zip(prompts, complete(client, prompts, **options).choices, strict=True):
        ids, found = original.tokenizer.encode(prompt), choice.logprobs
        logprobs = original.model(torch.tensor([ids])).logits[0].log_softmax(-1)
        expected = [logprobs[n, token].item() for n, token in enumerate(ids[1:])] + [
            logprobs[-1].max().item()
        ] * max_tokens
        assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
        assert found.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
        best = [max(top.values()) for top in found.top_logprobs[1 : len(ids)]]
        assert best == pytest.approx(logprobs[:-1].max(-1).values.tolist(), abs=1e-3)
        assert all(map(choice.text.startswith, found.tokens, found.text_offset))
        parts = [chunk.choices[0] for chunk in complete(client, ids, stream=True, **options)]
        assert [token for part in parts for token in part.logprobs.tokens] == found.tokens


def test_an_echoed_end_token_has_its_entry_too(client, original):
    end = original.tokenizer.eos_token_id
    choice = complete(client, [5, 6], echo=True, logprobs=1, max_tokens=1, logit_bias={end: 100}).choices[0]
    assert (len(choice.logprobs.token_logprobs), choice.finish_reason) == (3, "stop")


def test_the_tokenizers_routes(server, original):
    ids = original.tokenizer.encode(PROMPT)
    answer = server.http.post("/tokenize", json={"model": "m", "prompt": PROMPT, "return_token_strs": True}).json()
    assert ("".join(answer.pop("token_strs")), answer) == (
        PROMPT,
        {"count": len(ids), "max_model_len": 1024, "tokens": ids},
    )
    assert server.http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": PROMPT}
    for asking in (True, False):
        expected = original.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=asking, return_dict=False)
        answer = server.http.post("/tokenize", json={"messages": MESSAGES, "add_generation_prompt": asking})
        assert answer.json()["tokens"] == expected
    assert server.http.get("/tokenizer_info").json()["eos_token"] == original.tokenizer.eos_token
    assert [server.http.post(path, json={"tokens": [-1]}).status_code for path in ("/tokenize", "/detokenize")] == [
        400
    ] * 2


@pytest.mark.slow
def test_the_flags_for_origins_and_reasoning(chat_model, tmp_path):
    with served(chat_model, tmp_path / "log", "--allow-origin", "HTTPS://App.test:443/", "--reasoning") as server:
        answer = server.http.get("/health", headers={"Origin": "https://app.test"})
    assert answer.headers["access-control-allow-origin"] == "https://app.test"
    assert "--reasoning does nothing" in (tmp_path / "log").read_text(encoding="utf-8")
    assert "not an origin" in CliRunner().invoke(main, ["serve", "m", "--allow-origin", "http://app.test/a"]).stderr
