"""From a request's prompts and settings to a running job."""

import asyncio
from collections.abc import Mapping
from itertools import product
from typing import Any

from starlette.requests import ClientDisconnect, Request

from kvport.decode.factory import EngineFactory
from kvport.decode.seeds import fresh_seed, nth_seed
from kvport.server.errors import Refusal
from kvport.server.limits import MAX_SEQUENCES, Limits
from kvport.server.metrics import Metrics
from kvport.server.worker import Job, Worker
from kvport.settings import Settings
from kvport.text.generation import Generation
from kvport.text.prompts import Messages, Prompt, constraint_for, prepare, prompt_ids, settings_for
from kvport.text.tokenizers import load_tokenizer


class Service:
    """One model, served. `defaults` are the operator's settings, which come before the file's."""

    def __init__(
        self, name: str, engines: EngineFactory, limits: Limits, defaults: Mapping[str, Any], reasoning: bool = False
    ) -> None:
        self.name = name
        self.reasoning = reasoning
        self.info = engines.info
        self.limits = limits
        self.tokenizer = load_tokenizer(self.info.tokenizer)
        self.metrics = Metrics()
        self.worker = Worker(lambda: engines.new_engine(limits.batch_size, limits.prefix_bytes), limits, self.metrics)
        self._defaults = {"overflow": "stop"} | {name: value for name, value in defaults.items() if value is not None}
        self._watchers: set[asyncio.Task[None]] = set()
        prepare([0], self.settings({}, {}), self.tokenizer, self.info)  # Refuse nonsense now, not at every request.

    def settings(self, given: Mapping[str, Any], route_defaults: Mapping[str, Any]) -> Settings:
        limit = self.limits.max_tokens
        if (given.get("max_new_tokens") or 0) > limit:
            raise Refusal(400, f"max_tokens is above this server's limit of {limit:,}.", param="max_tokens")
        settings = Settings.resolve({**self.info.defaults, **route_defaults, **self._defaults}, **given)
        return settings.model_copy(update={"max_new_tokens": min(settings.max_new_tokens, limit)})

    async def start(
        self,
        request: Request,
        prompts: list[Prompt | Messages],
        settings: Settings,
        *,
        n: int = 1,
        top: int | None = None,
        score_prompt: bool = False,
        streamed: bool = False,
    ) -> Job:
        """Queue `n` generations of each prompt. They end early if the client hangs up."""
        if len(prompts) * n > MAX_SEQUENCES:
            raise Refusal(400, f"A request may ask for {MAX_SEQUENCES} choices, counting every prompt.", param="n")
        with self.worker.places(len(prompts) * n):
            job = Job(
                await asyncio.to_thread(self._prepare, prompts, settings, n, top, score_prompt), streamed=streamed
            )
            self.worker.submit(job)
        watcher = asyncio.create_task(self._cancel_when_gone(request, job))
        self._watchers.add(watcher)  # The loop holds tasks weakly.
        watcher.add_done_callback(self._watchers.discard)
        return job

    async def _cancel_when_gone(self, request: Request, job: Job) -> None:
        """An ASGI server reports a disconnect when the client leaves, and also once the response has been sent."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self.worker.cancel(job)
            job.deliver(ClientDisconnect())

    def _prepare(
        self, prompts: list[Prompt | Messages], settings: Settings, n: int, top: int | None, score_prompt: bool
    ) -> list[Generation]:
        settings = settings_for(prompts[0], settings, self.tokenizer, self.info)
        seed = fresh_seed() if settings.seed is None else settings.seed
        seeded = [settings.model_copy(update={"seed": nth_seed(seed, choice)}) for choice in range(n)]
        encoded = [prompt_ids(prompt, self.tokenizer, self.info, settings.overflow) for prompt in prompts]
        constraint = constraint_for(settings, self.tokenizer, self.info)
        return [
            prepare(
                ids,
                own,
                self.tokenizer,
                self.info,
                index=index,
                top=top,
                reuse=True,
                constraint=constraint,
                score_prompt=score_prompt,
            )
            for index, (ids, own) in enumerate(product(encoded, seeded))
        ]
