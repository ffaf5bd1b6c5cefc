"""Events, in the shapes that OpenAI's clients read: whole, or as server-sent chunks."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any, ClassVar

from kvport.server.errors import as_refusal
from kvport.server.service import Service
from kvport.server.worker import Job
from kvport.text.generation import Event, Result

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # What OpenAI sends, as JSON has no infinity.


class Reply(ABC):
    """A whole choice and a chunk are made alike, one from all of its events and the other from a few."""

    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, service: Service, job: Job, *, n: int, logprobs: bool) -> None:
        self._tokenizer = service.tokenizer
        self._job = job
        self._n = n
        self._with_logprobs = logprobs
        self._results: dict[int, Result] = {}
        self._head = {"id": self.ID_PREFIX + secrets.token_hex(12), "created": int(time.time()), "model": service.name}

    async def whole(self) -> Json:
        choices: list[list[Event]] = [[] for _ in self._job.generations]
        async for events in self._job:
            for event in events:
                choices[event.prompt_index].append(event)
        body = [self._choice(events, streamed=False) for events in choices]
        return self._head | {"object": self.WHOLE, "choices": body, "usage": self._usage()}

    async def chunks(self, *, include_usage: bool) -> AsyncIterator[str]:
        head = self._head | {"object": self.CHUNK}
        try:
            async for events in self._job:
                shown = [event for event in events if event.text or event.result or self._with_logprobs]
                if shown:
                    yield "".join(_frame(head | {"choices": [self._choice([one], streamed=True)]}) for one in shown)
        except Exception as error:  # The status line has gone out.
            yield _frame(as_refusal(error).openai_body())
            return
        if include_usage:
            yield _frame(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _choice(self, events: list[Event], *, streamed: bool) -> Json:
        index, result = events[-1].prompt_index, events[-1].result
        if result:
            self._results[index] = result
        tokens = [event for event in events if event.token_id is not None]
        logprobs = self._logprobs(index, tokens) if self._with_logprobs else None
        content = self._content(index, "".join(event.text for event in events), streamed)
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": result and result.finish_reason}

    def _usage(self) -> Json:
        firsts = [result for index, result in self._results.items() if index % self._n == 0]
        prompt = sum(result.prompt_tokens for result in firsts)
        completion = sum(len(result.token_ids) for result in self._results.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(result.reused_tokens for result in firsts)},
        }

    @abstractmethod
    def _content(self, index: int, text: str, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, tokens: list[Event]) -> Json: ...


class CompletionReply(Reply):
    ID_PREFIX = "cmpl-"
    WHOLE = CHUNK = "text_completion"

    def __init__(
        self, service: Service, job: Job, *, n: int, logprobs: bool, prompts: Sequence[str], echo: bool
    ) -> None:
        super().__init__(service, job, n=n, logprobs=logprobs)
        own = [prompt for prompt in prompts for _ in range(n)]
        self._echoes = dict(enumerate(own)) if echo else {}
        self._offsets = [len(prompt) for prompt in own]

    def _content(self, index: int, text: str, streamed: bool) -> Json:
        return {"text": self._echoes.pop(index, "") + text}

    def _logprobs(self, index: int, tokens: list[Event]) -> Json:
        label = self._tokenizer.label
        body: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for event in tokens:
            token, logprob = _chosen(event)
            body["tokens"].append(label(token))
            body["token_logprobs"].append(_finite(logprob))
            body["top_logprobs"].append({label(one): _finite(own) for one, own in (*event.top, (token, logprob))})
            body["text_offset"].append(self._offsets[index])
            # Counted from the token, as its text may be held back: every byte but a continuation starts a character.
            self._offsets[index] += sum(byte >> 6 != 2 for byte in self._tokenizer.token_bytes(token))
        return body


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl-"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, service: Service, job: Job, *, n: int, logprobs: bool) -> None:
        super().__init__(service, job, n=n, logprobs=logprobs)
        self._roles = {index: {"role": "assistant"} for index in range(n)}

    def _content(self, index: int, text: str, streamed: bool) -> Json:
        return {"delta" if streamed else "message": self._roles.pop(index, {}) | {"content": text}}

    def _logprobs(self, index: int, tokens: list[Event]) -> Json:
        content = [
            self._entry(*_chosen(event)) | {"top_logprobs": [self._entry(*candidate) for candidate in event.top]}
            for event in tokens
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {"token": self._tokenizer.label(token), "logprob": _finite(logprob), "bytes": list(data) or None}


def _chosen(event: Event) -> tuple[int, float]:
    assert event.token_id is not None and event.logprob is not None
    return event.token_id, event.logprob


def _finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def _frame(body: Json) -> str:
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n"
