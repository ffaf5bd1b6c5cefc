"""Runs the one batch in a thread, which requests reach through jobs."""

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
    """A request's counts of tokens."""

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
        self._queue: asyncio.Queue[Outcome | None] = asyncio.Queue()

    @property
    def finished(self) -> bool:
        """Whether all its generations have ended with a result."""
        return not self._unfinished

    def usage(self) -> Usage:
        """Count the tokens so far. As at OpenAI, a prompt counts once however many choices it has."""
        firsts = self.generations[:: self.n]
        return Usage(
            prompt=sum(len(generation.prompt_ids) for generation in firsts),
            cached=sum(generation.reused_tokens for generation in firsts),
            completion=sum(generation.token_count for generation in self.generations),
        )

    def collect(self, events: list[Event]) -> list[Outcome | None]:
        """Take one generation's new events, and return what is now due to the request. None marks the end."""
        if is_last(events):
            self._unfinished -= 1
        self._held += events
        if self._unfinished and not self._streamed:
            return []
        due, self._held = self._held, []
        return [due] if self._unfinished else [due, None]

    def put(self, item: Outcome | None) -> None:
        """Hand an item to the request's task. Call this on the event loop."""
        self._queue.put_nowait(item)

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        while (item := await self._queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
            if not self._queue.empty():  # With a backlog nothing else waits, and a hang-up would go unnoticed.
                await asyncio.sleep(0)


Deliveries = list[tuple[Job, Outcome | None]]


class Worker:
    """Owns the engine. Other threads only post commands, which it carries out between steps."""

    def __init__(self, new_engine: Callable[[], Engine], limits: Limits, metrics: Metrics) -> None:
        self._new_engine = new_engine
        self._generations = GenerationLoop(new_engine())
        self._metrics = metrics
        self._jobs: dict[Generation, Job] = {}
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._capacity = limits.batch_size + limits.queue
        self._taken = 0
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="kvport-engine", daemon=True)
        metrics.running.set_function(lambda: self._generations.engine.running)
        metrics.waiting.set_function(lambda: max(self._taken - self._generations.engine.running, 0))

    def start(self) -> None:
        """Start the thread. Call this on the event loop that the requests run on."""
        self._event_loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        """End the thread, after the commands that it has been given."""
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
        """Queue a job's generations."""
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
            self._generations.add(generation)

    def _drop(self, job: Job) -> None:
        for generation in job.generations:
            self._forget(generation)
            self._generations.remove(generation)

    def _forget(self, generation: Generation) -> None:
        if self._jobs.pop(generation, None) is not None:
            self._count(-1)

    def _step(self) -> None:
        due: Deliveries = []
        try:
            self._collect_step(due)
        finally:  # A job that has just ended is no longer among those that a restart would answer.
            self._deliver(due)

    def _collect_step(self, due: Deliveries) -> None:
        """Step the engine, count what it made, and add to `due` what the requests should get."""
        tokens = 0
        for generation, outcome in self._generations.step():
            if (job := self._jobs.get(generation)) is None:  # Another of its choices has just failed.
                continue
            if isinstance(outcome, Exception):
                due.append((job, outcome))
                self._drop(job)
                continue
            new = len(outcome)
            if is_last(outcome):
                new -= 1
                self._forget(generation)
            if outcome and generation.token_count == new:
                self._record_first_token(job, generation)
            tokens += new
            due += [(job, item) for item in job.collect(outcome)]
        self._metrics.generated_tokens.inc(tokens)

    def _deliver(self, due: Deliveries) -> None:
        """Wake the event loop once for a whole step, as each waking takes time from the model."""
        if due:
            with suppress(RuntimeError):  # The loop has closed.
                self._event_loop.call_soon_threadsafe(_put_all, due)

    def _record_first_token(self, job: Job, generation: Generation) -> None:
        now = time.perf_counter()
        job.first_token_at = job.first_token_at or now
        self._metrics.prompt_tokens.inc(len(generation.prompt_ids))
        self._metrics.reused_tokens.inc(generation.reused_tokens)
        self._metrics.first_token.observe(now - job.created)

    def _restart(self, error: Exception) -> None:
        """Fail every job with the error, and go on with a new engine."""
        self._generations = GenerationLoop(self._new_engine())
        jobs = set(self._jobs.values())
        for job in jobs:
            self._drop(job)
        self._deliver([(job, error) for job in jobs])


def _put_all(due: Deliveries) -> None:
    for job, item in due:
        job.put(item)
