"""Servers on loopback for tests: a real `kvport serve` process, or the same app in a thread around a toy model."""

import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from kvport.server import listener
from kvport.server.access import Access
from kvport.server.app import create_app
from kvport.server.limits import Limits
from kvport.server.service import Service
from toy import ToyEngines

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'The' if add_generation_prompt }}"


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.01)


class Server:
    def __init__(self, url, process=None):
        self.url = url
        self.process = process
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False)

    def openai(self, key="unused"):
        http = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=http)

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def places(self):
        return self.metric("kvport_running_sequences") + self.metric("kvport_waiting_sequences")

    def begin(self, path, body, length=None):
        """Send a request on a bare socket, for the caller to abandon."""
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), timeout=60)
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {length or len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection


@contextmanager
def served(model, log, *flags, env=None):
    command = [sys.executable, "-m", "kvport", "serve", str(model), "--port", "0", "--threads", "1", *flags]
    with log.open("wb") as stream, subprocess.Popen(command, stderr=stream, env=env) as process:
        try:
            wait_until(lambda: process.poll() is not None or b"/ui" in log.read_bytes())
            found = re.search(r"http://127\.0\.0\.1:\d+", log.read_text(encoding="utf-8"))
            assert found, log.read_text(encoding="utf-8")
            server = Server(found[0], process)
            with server.http:
                yield server
        finally:
            process.kill()


@contextmanager
def served_toy(session, api_key=None, *, origins=(), hosts=(), proxies=(), reasoning=False, defaults=None, **limits):
    service = Service("toy", ToyEngines(session), Limits(**limits), defaults or {}, reasoning)
    access = Access(api_key.split() if api_key else (), origins, hosts, proxies)
    runner = listener.create_server(create_app(service, access))
    with listener.listen("127.0.0.1", 0) as bound:
        server = Server(listener.url_of(bound))
        thread = threading.Thread(target=runner.run, args=([bound],), daemon=True)
        thread.start()
        try:
            with server.http:
                yield server
        finally:
            runner.should_exit = True
            thread.join(60)
