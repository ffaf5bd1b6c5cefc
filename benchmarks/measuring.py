"""Timing one table. The machine's speed drifts, so the engines take turns, in alternating order."""

import json
import signal
import subprocess
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from artifacts import HERE, Artifacts, Entry, Failed
from engines import THREADS
from sources import SMALL
from tables import PARAGRAPH, PROMPT, Table
from tokenizers import Tokenizer

CASE_ROUNDS, EXPORT_ROUNDS, LONG_STEPS = 5, 3, 17


@dataclass
class Results:
    values: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """By entry and quantity, the value of each round."""
    left_out: dict[str, str] = field(default_factory=dict)
    bandwidth: list[float] = field(default_factory=list)

    def of(self, entry: Entry) -> dict[str, list[float]]:
        return self.values.setdefault(entry.name, {})

    def keep(self, entry: Entry, values: dict[str, float], case: str = "") -> None:
        for name, value in values.items():
            self.of(entry).setdefault(f"{case} {name}".strip(), []).append(value)


class Worker:
    """Stopped between its turns, so that its spinning threads take nothing from the next one."""

    def __init__(self, entry: Entry, artifacts: Artifacts, context: int | None = None) -> None:
        options: dict[str, Any] = {"draft": str(artifacts.path(entry.draft))} if entry.draft else {}
        options |= {"context": context} if context and entry.engine == "llama.cpp" else {}
        command = [sys.executable, HERE / "worker.py", entry.engine, artifacts.path(entry), json.dumps(options)]
        self.started = time.perf_counter()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(command, env=artifacts.environment(entry), **pipes)

    def ask(self, *request: Any) -> dict[str, float]:
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise Failed("The engine cannot load or run its file.")
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(answer)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()


def bandwidth() -> float:
    """Bytes a second that the threads read together from arrays far larger than any cache."""
    arrays = [np.ones(1 << 26, np.float32) for _ in range(THREADS)]
    with ThreadPoolExecutor(THREADS) as pool:
        started = time.perf_counter()
        list(pool.map(np.max, arrays))
        return sum(array.nbytes for array in arrays) / (time.perf_counter() - started)


class Measurement:
    def __init__(self, table: Table, artifacts: Artifacts) -> None:
        self.results = Results()
        self._table, self._artifacts = table, artifacts
        model = table.files[0].model
        self._trained = "/" in model
        self._tokenizer = Tokenizer.from_file(
            str(artifacts.source(model if self._trained else SMALL) / "tokenizer.json")
        )
        self._ids = self._tokenizer.encode(PARAGRAPH).ids[:PROMPT]
        self._usable: list[Entry] = []

    def prepare(self) -> None:
        """Make each file and run it once, which also brings it into the page cache."""
        for entry in filter(self._artifacts.offers, self._table.files):
            try:
                with Worker(entry, self._artifacts) as worker:
                    worker.ask("speed", self._ids[:8], 1)
            except Failed as error:
                print(f"{entry.name} failed: {error}", file=sys.stderr)
                self.results.left_out[entry.name] = str(error)
            else:
                self._usable.append(entry)
                self.results.keep(entry, self._artifacts.cost(entry))

    def run(self, rounds: int) -> None:
        for index in range(min(rounds, EXPORT_ROUNDS)):
            for entry in _in_turn(self._among(self._table.remade), index):
                self.results.keep(entry, {"remake_seconds": self._artifacts.time_making(entry)})
        self._first_tokens(2 * rounds + 1)
        with self._workers(self._among(dict.fromkeys([*self._table.entries, *self._table.cases]))) as workers:
            self._rounds(workers, rounds)
        self._long_contexts(rounds)
        for entry in self._among(self._table.once):
            for name, request in self._table.once[entry](self._ids, 0).items():
                with Worker(entry, self._artifacts) as worker:
                    worker.ask("speed", self._ids * 2, 2)  # What a pass needs for itself is no part of the cache.
                    self.results.keep(entry, worker.ask(*request), name)

    def _among(self, entries: Iterable[Entry]) -> list[Entry]:
        return [entry for entry in entries if entry in self._usable]

    @contextmanager
    def _workers(self, entries: list[Entry], context: int | None = None) -> Iterator[dict[Entry, Worker]]:
        with ExitStack() as stack:
            workers = {entry: stack.enter_context(Worker(entry, self._artifacts, context)) for entry in entries}
            for worker in workers.values():
                worker.ask("speed", self._ids, 2)
            yield workers

    def _first_tokens(self, starts: int) -> None:
        for index in range(starts):
            for entry in _in_turn(self._among(self._table.started), index):
                with Worker(entry, self._artifacts) as worker:
                    worker.ask("speed", self._ids[:8], 0)
                    self.results.keep(entry, {"first_token": time.perf_counter() - worker.started})

    def _rounds(self, workers: dict[Entry, Worker], rounds: int) -> None:
        for index in range(rounds):
            print(f"Round {index + 1} of {rounds}", file=sys.stderr)
            self.results.bandwidth.append(bandwidth())
            for entry in _in_turn(workers, index):
                workers[entry].ask("speed", self._ids[:4], 1)  # Wakes its threads.
                if entry in self._table.entries:
                    self.results.keep(entry, workers[entry].ask("speed", self._ids, self._table.steps))
                if entry in self._table.cases and index < CASE_ROUNDS:
                    for name, request in self._table.cases[entry](self._ids, index).items():
                        self.results.keep(entry, workers[entry].ask(*request), name)

    def _long_contexts(self, rounds: int) -> None:
        entries, count = self._among(self._table.long), rounds * LONG_STEPS
        with self._workers(entries, self._table.long_prompt + count + 2) as long, self._workers(entries) as short:
            for entry, worker in long.items():
                self.results.keep(
                    entry, worker.ask("begin", self._ids * (self._table.long_prompt // PROMPT), count), "long"
                )
                short[entry].ask("begin", self._ids, count)
            for index in range(rounds):
                for entry in _in_turn(entries, index):
                    self.results.keep(entry, long[entry].ask("go_on", LONG_STEPS), "long")
                    self.results.keep(entry, short[entry].ask("go_on", LONG_STEPS), "short")

    def measure_quality(self, text: Path) -> None:
        """It does not depend on the machine's load, so it is kept with the file."""
        ids = self._tokenizer.encode(text.read_text(encoding="utf-8")).ids[:2048]
        windows, work = np.reshape(ids, (4, 512)).tolist(), self._artifacts.work
        name = f"{zlib.crc32(json.dumps(ids).encode()):08x}"
        for entry in self._among(self._table.entries) if self._trained and self._table.quality else ():
            original = Entry(entry.model, "torch cached", "fp32")
            reference, kept = work / f"{original.file_name}.{name}.npy", work / f"kl-{entry.file_name}.{name}.json"
            if entry.engine.startswith("torch"):
                continue
            if not reference.exists():
                with Worker(original, self._artifacts) as worker:
                    worker.ask("save_reference", windows, str(reference))
            if not kept.exists() or kept.stat().st_mtime < self._artifacts.path(entry).stat().st_mtime:
                with Worker(entry, self._artifacts) as worker:
                    kept.write_text(json.dumps(worker.ask("divergence", windows, str(reference))), encoding="utf-8")
            self.results.keep(entry, json.loads(kept.read_text(encoding="utf-8")))


def _in_turn(entries: Iterable[Entry], index: int) -> list[Entry]:
    return list(entries)[:: -1 if index % 2 else 1]
