"""Turns a request's prompts and settings into a running job."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.requests import ClientDisconnect, Request

from kvport.decode.factory import EngineFactory
from kvport.server.access import cache_owner
from kvport.server.bodies import Body
from kvport.server.errors import Refusal
from kvport.server.limits import MAX_ANSWER_SCORES, MAX_PROMPT_SCORES, MAX_SEQUENCES, Limits
from kvport.server.metrics import Metrics
from kvport.server.request_log import JOB
from kvport.server.worker import Job, Worker
from kvport.settings import Settings, overridden
from kvport.text.chat.messages import ChatPrompt
from kvport.text.constraints.limits import grammar_owner
from kvport.text.generation import Generation
from kvport.text.prompts import EncodedPrompt, Prompt, encode_prompt
from kvport.text.running import start_generations
from kvport.text.tokenizers import load_tokenizer


class Service:
    """Serves one model. `defaults` are the operator's settings, which override the file's."""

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
        # Refuse nonsense in the defaults now, and not at every request.
        start_generations([EncodedPrompt([0], self.settings({}, {}))], self.tokenizer, self.info)

    def settings(self, given: Mapping[str, Any], route_defaults: Mapping[str, Any]) -> Settings:
        """Resolve a request's settings. Clients ask for long answers by habit, so the server's limit caps them."""
        settings = Settings.resolve(overridden({**self.info.defaults, **route_defaults}, self._defaults), **given)
        return settings.model_copy(update={"max_new_tokens": min(settings.max_new_tokens, self.limits.max_tokens)})

    async def start(
        self, request: Request, body: Body, prompts: Sequence[Prompt | ChatPrompt], **route_defaults: Any
    ) -> Job:
        """Queue the generations that a request asks for. They end early if the client hangs up."""
        count, owner = len(prompts) * body.samples, cache_owner(request, body.cache_labels())
        if count > MAX_SEQUENCES:
            raise Refusal(400, f"A request may ask for {MAX_SEQUENCES} choices, counting every prompt.", param="n")
        grammar_owner.set(owner)  # The thread below gets a copy of this request's context.
        with self.worker.places(count):
            generations = await asyncio.to_thread(self._prepare, body, prompts, route_defaults, owner)
            job = request.scope[JOB] = Job(generations, n=body.samples, streamed=body.streamed)
            self.worker.submit(job)
        watcher = asyncio.create_task(self._cancel_when_gone(request, job))
        self._watchers.add(watcher)  # The loop holds tasks weakly.
        watcher.add_done_callback(self._watchers.discard)
        return job

    async def _cancel_when_gone(self, request: Request, job: Job) -> None:
        """Free the job's places once ASGI reports a disconnect: when the client leaves, or the response is sent."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self.worker.cancel(job)
            job.put(ClientDisconnect())

    def _prepare(
        self, body: Body, prompts: Sequence[Prompt | ChatPrompt], route_defaults: Mapping[str, Any], owner: bytes
    ) -> list[Generation]:
        """Encode the prompts and make their generations. This can take a while, so it runs in a thread."""
        settings, n, top = self.settings(body.settings(), route_defaults), body.samples, body.top
        encoded = [encode_prompt(prompt, settings, self.tokenizer, self.info) for prompt in prompts]
        if top is not None:
            prompt_tokens = sum(len(prompt.ids) for prompt in encoded) if body.scores_prompt else 0
            _require_few_scores(prompt_tokens * n * (1 + top), MAX_PROMPT_SCORES, "The prompts")
            new_tokens = len(encoded) * settings.max_new_tokens
            _require_few_scores(new_tokens * n * (1 + top), MAX_ANSWER_SCORES, "The answers")
        return list(
            start_generations(
                encoded,
                self.tokenizer,
                self.info,
                n=n,
                top=top,
                score_prompt=body.scores_prompt,
                reuse=True,
                owner=owner,
            )
        )


def _require_few_scores(count: int, limit: int, whose: str) -> None:
    if count > limit:
        message = (
            f"{whose} would get up to {count:,} log-probabilities, and the limit is {limit:,}. "
            "Send fewer prompts at once, or lower logprobs, n or max_tokens."
        )
        raise Refusal(400, message, param="logprobs")
