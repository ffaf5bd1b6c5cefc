"""The table `server`: `kvport serve` beside the library and, if it is given, llama.cpp's server."""

import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from engines import THREADS
from report import print_markdown, spread

import kvport

CLIENTS = 16
TOKENS = 128
SHORT_PROMPT = 16
PREFIX = 500
SUFFIX = 8
WORDS = "the a river stone keeps falls under old bright market who slowly and winter door of sings north with bread"

LIBRARY = "Library, decode (tokens/s)"
ONE = "One client, decode (tokens/s)"
ONE_TOTAL = "One client, whole request (tokens/s)"
MANY = f"{CLIENTS} clients, total (tokens/s)"
COLD = f"First token, new {PREFIX}-token prefix (ms)"
WARM = "First token, that prefix again (ms)"
RATIOS = {
    "One client over the library": (ONE, LIBRARY),
    f"{CLIENTS} clients over one": (MANY, ONE_TOTAL),
    "New prefix over repeated": (COLD, WARM),
}


class Timing(NamedTuple):
    first: float
    total: float


class Prompts:
    """Token ids that share no start with earlier ones, so that no server finds them in a cache."""

    def __init__(self, model: kvport.Model) -> None:
        self._tokenizer = model.tokenizer
        self._random = random.Random(0)

    def new(self, length: int) -> list[int]:
        text = " ".join(self._random.choices(WORDS.split(), k=length))
        return self._tokenizer.encode(text, add_special_tokens=False)[:length]


def request(port: int, prompt: list[int], tokens: int) -> Timing:
    """One greedy, streamed completion. The client is bare, as it shares the cores with the server."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    connection, started = HTTPConnection("127.0.0.1", port, timeout=600), time.perf_counter()
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    frames = [(time.perf_counter() - started, line) for line in response if line.startswith(b"data: {")]
    connection.close()
    if not frames or json.loads(frames[-1][1][6:]).get("usage", {}).get("completion_tokens") != tokens:
        raise SystemExit(f"The server on port {port} answered {response.status} without {tokens} tokens: {frames[-1:]}")
    return Timing(frames[0][0], frames[-1][0])


def measure_server(port: int, prompts: Prompts, tokens: int) -> dict[str, float]:
    alone = request(port, prompts.new(SHORT_PROMPT), tokens)
    crowd, started = [prompts.new(SHORT_PROMPT) for _ in range(CLIENTS)], time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(lambda prompt: request(port, prompt, tokens), crowd))
    together = time.perf_counter() - started
    prefix = prompts.new(PREFIX)
    cold, warm = (request(port, prefix + prompts.new(SUFFIX), 1).first for _ in range(2))
    return {
        ONE: (tokens - 1) / (alone.total - alone.first),
        ONE_TOTAL: tokens / alone.total,
        MANY: CLIENTS * tokens / together,
        COLD: cold * 1000,
        WARM: warm * 1000,
    }


def measure_library(model: kvport.Model, prompts: Prompts, tokens: int) -> dict[str, float]:
    settings = {"temperature": 0, "ignore_eos": True, "speculate": False}
    result = model.generate(prompts.new(SHORT_PROMPT), max_new_tokens=tokens, **settings)
    return {LIBRARY: (tokens - 1) / (result.seconds - result.first_token_seconds)}


@contextmanager
def running(command: list[str]) -> Iterator[int]:
    """Start a server on a free loopback port, and give the port once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} did not start:\n{log.read().decode(errors='replace')[-2000:]}")
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()


def is_healthy(port: int) -> bool:
    with suppress(OSError):
        connection = HTTPConnection("127.0.0.1", port, timeout=5)
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def commands(path: Path, llama_server: Path | None, gguf: Path | None) -> dict[str, list[str]]:
    threads = ["--threads", str(THREADS)]
    found = {"kvport": [sys.executable, "-m", "kvport", "serve", str(path), "--no-speculate", *threads]}
    if llama_server:
        slots = ["--parallel", str(CLIENTS), "--ctx-size", str(CLIENTS * 1024)]
        found["llama.cpp"] = [str(llama_server), "--model", str(gguf), *slots, *threads]
    return found


def rows_of(measured: dict[str, list[dict[str, float]]]) -> list[list[str]]:
    """Give a row for each figure and a column for each server. A ratio is taken within each round."""

    def cell(values: list[float], digits: int = 0) -> str:
        return spread(values, digits) if values else ""

    rows = [
        [name, *(cell([one[name] for one in own if name in one]) for own in measured.values())]
        for name in (LIBRARY, ONE, ONE_TOTAL, MANY, COLD, WARM)
    ]
    for name, (over, under) in RATIOS.items():
        ratios = ([one[over] / one[under] for one in own if under in one] for own in measured.values())
        rows.append([name, *(cell(values, 2) for values in ratios)])
    if "llama.cpp" in measured:
        ratios = [ours[MANY] / theirs[MANY] for ours, theirs in zip(*measured.values(), strict=True)]
        rows.append([f"{CLIENTS} clients, over llama.cpp", cell(ratios, 2), ""])
    return rows


def print_serving(path: Path, llama_server: Path | None, gguf: Path | None, rounds: int) -> None:
    """Measure the servers in turn, and print their table."""
    model = kvport.load(path, device="cpu", threads=THREADS)
    prompts = Prompts(model)
    measured: dict[str, list[dict[str, float]]] = defaultdict(list)
    with ExitStack() as stack:
        started = commands(path, llama_server, gguf).items()
        ports = {name: stack.enter_context(running(command)) for name, command in started}
        measure_library(model, prompts, 8)
        for port in ports.values():
            request(port, prompts.new(SHORT_PROMPT), 8)
        for number in range(rounds):
            print(f"Round {number + 1} of {rounds}", file=sys.stderr)
            library = measure_library(model, prompts, TOKENS)
            for name, port in ports.items():
                time.sleep(0.5)  # The threads of whatever ran last spin for a moment.
                figures = measure_server(port, prompts, TOKENS)
                measured[name].append(figures | library if name == "kvport" else figures)
    print("\n### server")
    print_markdown(["", *measured], rows_of(measured))
