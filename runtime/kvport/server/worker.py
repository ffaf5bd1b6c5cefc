"""The thread that runs the one batch, and the jobs through which requests reach it."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from kvport.decode.engine import Engine
from kvport.server.errors import Refusal
from kvport.server.limits import Limits
from kvport.server.metrics import Metrics
from kvport.text.generation import Event, Generation
from kvport.text.running import GenerationLoop, Outcome, is_last


class Usage(NamedTuple):
    prompt: int
    cached: int
    completion: int


class Job:
    """One request's generations. The worker's thread delivers their events, and the request's task reads them."""

    def __init__(self, generations: list[Generation], *, n: int, streamed: bool) -> None:
        self.generations = generations
        self.n = n
        """How many successive generations share a prompt."""
        self.created = time.perf_counter()
        self.first_token_at: float | None = None
        self.failure: Refusal | None = None
        """What ended its stream, after the status had gone out."""
        self._streamed = streamed
        self._unfinished = len(generations)
        self._held: list[Event] = []
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[Outcome | None] = asyncio.Queue()

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def usage(self) -> Usage:
        """Count the tokens so far. As at OpenAI, a prompt counts once however many choices it has."""
        firsts = self.generations[:: self.n]
        return Usage(
            prompt=sum(len(generation.prompt_ids) for generation in firsts),
            cached=sum(generation.reused_tokens for generation in firsts),
            completion=sum(generation.token_count for generation in self.generations),
        )

    def deliver(self, outcome: Outcome) -> None:
        if isinstance(outcome, Exception):
            self._send(outcome)
            return
        self._held += outcome
        self._unfinished -= is_last(outcome)
        if self._streamed or not self._unfinished:  # Waking the event loop takes time from the model.
            self._send(self._held)
            self._held = []
        if not self._unfinished:
            self._send(None)

    def _send(self, item: Outcome | None) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        while (item := await self._queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
            await asyncio.sleep(0)  # With a backlog nothing else waits, and a hang-up would go unnoticed.


class Worker:
    """Owns the engine. Other threads only post commands, which it carries out between steps."""

    def __init__(self, new_engine: Callable[[], Engine], limits: Limits, metrics: Metrics) -> None:
        self._new_engine = new_engine
        self._scheduler = GenerationLoop(new_engine())
        self._metrics = metrics
        self._jobs: dict[Generation, Job] = {}
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._capacity = limits.batch_size + limits.queue
        self._taken = 0
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="kvport-engine", daemon=True)
        metrics.running.set_function(lambda: self._scheduler.engine.running)
        metrics.waiting.set_function(lambda: max(self._taken - self._scheduler.engine.running, 0))

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Hold places for a job that is being prepared, and that `submit` takes over before the block ends."""
        if count > self._capacity:
            raise Refusal(400, f"This server holds {self._capacity} sequences, and the request asks for {count}.")
        with self._lock:
            if self._taken + count > self._capacity:
                raise Refusal(503, "The server's queue is full. Try again shortly.", code="overloaded")
            self._taken += count
        try:
            yield
        finally:
            self._count(-count)

    def submit(self, job: Job) -> None:
        self._count(len(job.generations))
        self._commands.put(partial(self._add, job))

    def cancel(self, job: Job) -> None:
        """Free whatever places the job still has."""
        self._commands.put(partial(self._drop, job))

    def _count(self, change: int) -> None:
        with self._lock:
            self._taken += change

    def _run(self) -> None:
        while True:
            is_due = self._jobs and self._commands.empty()
            if (command := self._step if is_due else self._commands.get()) is None:
                return
            try:
                command()
            except Exception as error:  # Not one sequence's failure, which the engine contains: start afresh.
                self._restart(error)

    def _add(self, job: Job) -> None:
        for generation in job.generations:
            self._jobs[generation] = job
            self._scheduler.add(generation)

    def _drop(self, job: Job) -> None:
        for generation in job.generations:
            self._forget(generation)
            self._scheduler.remove(generation)

    def _forget(self, generation: Generation) -> None:
        if self._jobs.pop(generation, None) is not None:
            self._count(-1)

    def _step(self) -> None:
        for generation, outcome in self._scheduler.step():
            if (job := self._jobs.get(generation)) is None:  # Another of its choices has just failed.
                continue
            if isinstance(outcome, Exception):
                job.deliver(outcome)
                self._drop(job)
                continue
            self._record(job, generation, outcome)
            if is_last(outcome):
                self._forget(generation)
            job.deliver(outcome)

    def _record(self, job: Job, generation: Generation, events: list[Event]) -> None:
        new = sum(event.result is None for event in events)
        self._metrics.generated_tokens.inc(new)
        if events and generation.token_count == new:
            now = time.perf_counter()
            job.first_token_at = job.first_token_at or now
            self._metrics.prompt_tokens.inc(len(generation.prompt_ids))
            self._metrics.reused_tokens.inc(generation.reused_tokens)
            self._metrics.first_token.observe(now - job.created)

    def _restart(self, error: Exception) -> None:
        self._scheduler = GenerationLoop(self._new_engine())
        for job in set(self._jobs.values()):
            job.deliver(error)
            self._drop(job)
