"""Who may use the server, what one client can learn of another, and what the log keeps."""

import logging
import re
import socket
import threading

import httpx
import pytest
from click.testing import CliRunner

from kvport.server import limits
from kvport_cli import main
from servers import served_toy, wait_until
from toy import chaotic, toy_session

SHORT = {"prompt": "a", "max_tokens": 1}


@pytest.fixture(scope="module")
def server():
    with served_toy(toy_session(), hosts=["models.example"], origins=["https://app.example"]) as server:
        yield server


def cached(server, prompt, sender="127.0.0.1", headers=None, **fields):
    with httpx.Client(transport=httpx.HTTPTransport(local_address=sender, verify=False), trust_env=False) as http:
        answer = http.post(f"{server.url}/v1/completions", json=SHORT | {"prompt": prompt} | fields, headers=headers)
    return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture
def second_address():
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.2", 0))
        except OSError:
            pytest.skip("This system has one loopback address.")
    return "127.0.0.2"


@pytest.mark.parametrize(
    "client",
    [
        lambda name: {"headers": {"Authorization": f"Bearer {name}"}},
        lambda name: {"headers": {"X-Forwarded-For": f"10.0.0.{len(name)}"}},
        lambda name: {"cache_salt": name},
        lambda name: {"prompt_cache_key": name},
        lambda name: {"user": name},
    ],
    ids=["key", "forwarded address", "cache_salt", "prompt_cache_key", "user"],
)
def test_a_cached_prefix_serves_only_its_own_client(server, client, request):
    secret = f"{request.node.callspec.id}: my card is 4917 3058, please close it."
    assert cached(server, secret, **client("ann")) == 0
    assert cached(server, secret, **client("boris")) == 0
    assert cached(server, secret, **client("ann")) == len(secret) - 1


def test_only_a_trusted_proxy_can_name_a_clients_address(second_address):
    secret, claim = "My card is 4917 3058, please close it.", {"X-Forwarded-For": second_address}
    with served_toy(toy_session(), proxies=["127.0.0.3/32"]) as server:
        assert cached(server, secret, second_address) == 0
        assert cached(server, secret) == 0
        assert cached(server, secret, headers=claim) == 0
        assert cached(server, secret, "127.0.0.3", {"X-Forwarded-For": f"{second_address}, 10.0.0.1"}) == 0
        assert cached(server, secret, "127.0.0.3", claim) == len(secret) - 1


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        *[({"Host": host}, 200) for host in ("localhost:1", "[::1]:1", "192.168.1.4", "kvport", "llm_1:8000")],
        *[({"Host": host}, 200) for host in ("host.docker.internal", "llm.ai.svc.cluster.local", "Models.Example:1")],
        *[({"Host": host}, 403) for host in ("other.example", "127.0.0.1.other.example", "localhost.example", "ai.")],
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Origin": "https://app.example", "Sec-Fetch-Site": "cross-site"}, 200),
        *[({"Origin": origin}, 403) for origin in ("https://other.example", "null", "http://127.0.0.1:1", "")],
        ({"Host": "kvport", "Origin": "http://127.0.0.1:8080"}, 200),
        ({"Host": "kvport", "Origin": "https://chat.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "kvport", "Origin": "http://127.0.0.1:5173", "Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "kvport", "Origin": "http://other.example:8080"}, 403),
    ],
    ids=str,
)
def test_foreign_pages_and_public_names_are_refused(server, headers, status):
    assert server.http.post("/v1/completions", json=SHORT, headers=headers).status_code == status


def test_each_of_several_keys_opens_the_server_under_any_name():
    with served_toy(toy_session(), api_key="one two") as server:
        for key, status in (("one", 200), ("two", 200), ("one two", 401), ("", 401)):
            headers = {"Authorization": f"Bearer {key}".strip(), "Host": "models.example"}
            assert server.http.post("/", json=SHORT, headers=headers).status_code == status


@pytest.mark.parametrize(("flags", "refused"), [([], True), (["--no-api-key"], False), (["--api-key", "k"], False)])
def test_listening_beyond_loopback_needs_a_key_or_a_flag(flags, refused, tmp_path):
    """The file is missing, so the command always ends before it listens."""
    arguments = ["serve", str(tmp_path / "missing.onnx"), "--host", "0.0.0.0", *flags]
    said = CliRunner().invoke(main, arguments, env={"KVPORT_API_KEY": None}).stderr
    assert ("--no-api-key" in said, "missing.onnx" in said) == (refused, not refused)


@pytest.mark.parametrize("name", ["https://models.example", "a.example,b.example", "*.example"])
def test_an_allowed_host_that_no_request_could_match_is_refused(name, tmp_path):
    result = CliRunner().invoke(main, ["serve", str(tmp_path / "missing.onnx"), "--allow-host", name])
    assert "is not one whole name" in result.stderr


def test_headers_have_limits_of_time_and_size(server, monkeypatch):
    monkeypatch.setattr(limits, "HEADER_SECONDS", 0.2)
    whole, unfinished = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n", b"GET /health HTTP/1.1\r\nHost: loc"
    for requests in ([], [unfinished], [whole, unfinished]):
        with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=20) as connection:
            for request in requests:
                connection.sendall(request)
            assert connection.makefile("rb").read().count(b"200 OK") <= requests.count(whole)  # It reads to the end.
    monkeypatch.undo()
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=20) as connection:
        connection.sendall(unfinished + b"a" * limits.HEADER_BYTES)
        assert b" 400 " in connection.recv(100)
    assert server.http.get("/health", headers={"Cookie": "a" * limits.HEADER_BYTES}).status_code == 400


def test_each_request_gets_one_log_line_without_its_text(caplog):
    def scorer(tokens):
        return chaotic(tokens) * (float("nan") if tokens[0] == ord("!") else 1)

    def lines():
        """A line is logged after its reply, so another test's server may still be writing one."""
        return [record.getMessage() for record in caplog.records if record.thread not in other_threads]

    other_threads = {thread.ident for thread in threading.enumerate()}
    caplog.set_level(logging.INFO, "kvport.server")
    with served_toy(toy_session(scorer)) as server:
        for number, (path, fields) in enumerate(
            [
                ("/v1/completions?secret", {"n": 2, "max_tokens": 3}),
                ("/v1/completions", {"prompt": "!secret", "stream": True}),
                ("/v1/completions", {"top_p": "secret"}),
                ("/secret", {}),
            ]
        ):
            server.http.post(path, json={"prompt": "secret"} | fields)
            wait_until(lambda: len(lines()) > number)  # noqa: B023
    assert [re.search(r"status=(\d+)", line)[1] for line in lines()] == ["200", "500", "400", "404"]
    assert re.fullmatch(
        r"client=127.0.0.1 method=POST route=/v1/completions status=200 prompt_tokens=6 cached_tokens=0 "
        r"completion_tokens=6 first_token_seconds=[\d.]+ seconds=[\d.]+",
        lines()[0],
    )
    assert "secret" not in caplog.text
