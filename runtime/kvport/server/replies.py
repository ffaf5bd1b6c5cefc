"""Events, in the shapes that OpenAI's clients read: whole, or as server-sent chunks."""

import asyncio
import json
import secrets
import string
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, ClassVar

from kvport.decode.sampling import Scores
from kvport.server.bodies import Json
from kvport.server.errors import as_refusal
from kvport.server.service import Service
from kvport.server.worker import Job
from kvport.text.answer import AnswerForm, AnswerReader
from kvport.text.generation import Event, Result
from kvport.text.prompts import Prompt
from kvport.text.tools.syntax import ToolCall

_LOWEST_LOGPROB = -9999.0  # What OpenAI sends, as JSON has no infinity.
_ID_LENGTH = 9  # Mistral's templates take no other.
_ITEMS_AT_ONCE = 128


class Reply(ABC):
    """A whole choice and a chunk are made alike, one from all of its events and the other from a few."""

    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, service: Service, job: Job, *, n: int, logprobs: bool) -> None:
        self._tokenizer = service.tokenizer
        self._label = cache(service.tokenizer.label)
        self._job = job
        self._n = n
        self._with_logprobs = logprobs
        self._results: dict[int, Result] = {}
        self._head = {"id": self.ID_PREFIX + secrets.token_hex(12), "created": int(time.time()), "model": service.name}

    async def whole(self) -> bytes:
        choices: list[list[Event]] = [[] for _ in self._job.generations]
        async for events in self._job:
            for event in events:
                choices[event.prompt_index].append(event)
        if self._with_logprobs or sum(map(len, choices)) > _ITEMS_AT_ONCE:  # Other requests go on meanwhile.
            return await asyncio.to_thread(self._whole, choices)
        return self._whole(choices)

    def _whole(self, choices: list[list[Event]]) -> bytes:
        texts = []
        for events in choices:
            texts.append("".join(_json_pieces(self._choices(events, streamed=False)[0])))
            events.clear()
        head = _json(self._head | {"object": self.WHOLE, "usage": self._usage()})
        return f'{head[:-1]},"choices":[{",".join(texts)}]}}'.encode()

    async def chunks(self, *, include_usage: bool) -> AsyncIterator[str]:
        head = self._head | {"object": self.CHUNK}

        def frames(events: list[Event]) -> str:
            shown = [event for event in events if event.text or event.result or self._with_logprobs]
            choices = [choice for event in shown for choice in self._choices([event], streamed=True)]
            return "".join(_frame(head | {"choices": [choice]}) for choice in choices)

        try:
            async for events in self._job:
                if text := await asyncio.to_thread(frames, events) if self._is_large(events) else frames(events):
                    yield text
        except Exception as error:  # The status line has gone out.
            yield _frame(as_refusal(error).openai_body())
            return
        if include_usage:
            yield _frame(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _choices(self, events: list[Event], *, streamed: bool) -> list[Json]:
        """One, but for a stream, which may take none or several."""
        index, result = events[-1].prompt_index, events[-1].result
        if result:
            self._results[index] = result
        logprobs = self._logprobs(index, events) if self._with_logprobs else None
        contents = self._contents(index, "".join(event.text for event in events), streamed, result is not None)
        choices = [{"index": index, **content, "logprobs": None, "finish_reason": None} for content in contents]
        if choices:
            choices[-1] |= {"logprobs": logprobs, "finish_reason": result and self._finish_reason(index, result)}
        return choices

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

    def _finish_reason(self, index: int, result: Result) -> str:
        return result.finish_reason

    def _is_large(self, events: list[Event]) -> bool:
        return False

    @abstractmethod
    def _contents(self, index: int, text: str, streamed: bool, last: bool) -> list[Json]: ...

    @abstractmethod
    def _logprobs(self, index: int, events: list[Event]) -> Json: ...


class CompletionReply(Reply):
    ID_PREFIX = "cmpl-"
    WHOLE = CHUNK = "text_completion"

    def __init__(
        self, service: Service, job: Job, *, n: int, logprobs: bool, prompts: Sequence[Prompt], echo: bool
    ) -> None:
        super().__init__(service, job, n=n, logprobs=logprobs)
        self._prompts, self._echo = prompts, echo
        self._prompt_text = cache(self._decoded)
        self._echoed: set[int] = set()
        self._offsets: dict[int, int] = {}

    def _decoded(self, number: int) -> str:
        prompt = self._prompts[number]
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)

    def _is_large(self, events: list[Event]) -> bool:
        """A choice's first chunk has work to do on all of its prompt."""
        return (self._echo or self._with_logprobs) and events[0].prompt_index not in self._echoed

    def _contents(self, index: int, text: str, streamed: bool, last: bool) -> list[Json]:
        if self._echo and index not in self._echoed:
            text = self._prompt_text(index // self._n) + text
        self._echoed.add(index)
        return [{"text": text}]

    def _logprobs(self, index: int, events: list[Event]) -> Json:
        sequence, entries = self._job.generations[index].sequence, []
        if index not in self._offsets:
            self._offsets[index] = len(self._prompt_text(index // self._n))
            entries += self._prompt_entries(index) if self._echo else []
        scored = list(_scored(events))
        if self._echo and events[-1].result and sequence.end_token:  # Evaluation harnesses count on one for each step.
            scored.append(sequence.end_token)
        for token, scores in scored:
            entries.append((token, scores, self._offsets[index]))
            # Counted from the token, as its text may be held back: every byte but a continuation starts a character.
            self._offsets[index] += sum(byte >> 6 != 2 for byte in self._tokenizer.token_bytes(token))
        return {
            "tokens": [self._label(token) for token, _, _ in entries],
            "token_logprobs": [scores and _finite(scores.chosen) for _, scores, _ in entries],
            "top_logprobs": [scores and self._by_label(token, scores) for token, scores, _ in entries],
            "text_offset": [offset for _, _, offset in entries],
        }

    def _prompt_entries(self, index: int) -> list[tuple[int, Scores | None, int]]:
        sequence, text = self._job.generations[index].sequence, self._prompt_text(index // self._n)
        ids, decoder = sequence.tokens[: sequence.prompt_length], self._tokenizer.stream()
        is_added = not text or (ids[:1] == self._tokenizer.prefix_ids and not text.startswith(self._label(ids[0])))
        lengths = [0] * is_added + [len(decoder.push(token)) for token in ids[is_added:]]
        return list(zip(ids, [None, *sequence.prompt_scores], accumulate(lengths[:-1], initial=0), strict=True))

    def _by_label(self, token: int, scores: Scores) -> dict[str, float]:
        best: dict[str, float] = {}
        for one, logprob in (*scores.top, (token, scores.chosen)):
            best.setdefault(self._label(one), _finite(logprob))
        return best


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl-"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, service: Service, job: Job, *, n: int, logprobs: bool, form: AnswerForm) -> None:
        super().__init__(service, job, n=n, logprobs=logprobs)
        self._token_bytes = cache(lambda token: tuple(service.tokenizer.token_bytes(token)) or None)
        self._roles = {index: {"role": "assistant"} for index in range(n)}
        self._readers = [AnswerReader(form) for _ in range(n)] if form.thinking or form.calls else None
        self._called: set[int] = set()

    def _contents(self, index: int, text: str, streamed: bool, last: bool) -> list[Json]:
        reasoning, content, found = self._readers[index].push(text, last) if self._readers else ("", text, [])
        message: Json = {"content": content} | ({"reasoning_content": reasoning} if reasoning else {})
        calls = list(map(_tool_call, found))
        if calls:
            self._called.add(index)
        if not streamed:
            called = {"content": content or None, "tool_calls": calls} if calls else {}
            return [{"message": self._roles.pop(index) | message | called}]
        if not (content or reasoning or last or self._with_logprobs):
            return []
        deltas = [{"tool_calls": [{"index": number, **call}]} for number, call in enumerate(calls)]
        deltas = [*([message] if content or reasoning else []), *deltas, {}] if calls else [message]
        return [{"delta": self._roles.pop(index, {}) | delta} for delta in deltas]

    def _finish_reason(self, index: int, result: Result) -> str:
        return "tool_calls" if index in self._called and result.finish_reason == "stop" else result.finish_reason

    def _logprobs(self, index: int, events: list[Event]) -> Json:
        content = [
            self._entry(token, scores.chosen) | {"top_logprobs": [self._entry(*one) for one in scores.top]}
            for token, scores in _scored(events)
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._label(token), "logprob": _finite(logprob), "bytes": self._token_bytes(token)}


def _scored(events: list[Event]) -> Iterator[tuple[int, Scores]]:
    for event in events:
        if event.token_id is not None and event.logprob is not None:
            yield event.token_id, Scores(event.logprob, event.top)


def _tool_call(call: ToolCall) -> Json:
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function}


def _finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _json_pieces(value: Any) -> Iterator[str]:
    """A value's JSON, with long lists in several calls: no other thread runs during one."""
    if isinstance(value, dict) and value:
        for number, (key, item) in enumerate(value.items()):
            yield f"{',' if number else '{'}{_json(key)}:"
            yield from _json_pieces(item)
        yield "}"
    elif isinstance(value, list) and value:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            yield ("," if start else "[") + _json(value[start : start + _ITEMS_AT_ONCE])[1:-1]
        yield "]"
    else:
        yield _json(value)


def _frame(body: Json) -> str:
    return f"data: {_json(body)}\n\n"
