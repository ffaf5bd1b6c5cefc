"""Writes a job's events in the shapes that OpenAI's clients read: whole, or as server-sent chunks."""

import asyncio
import json
import secrets
import string
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from functools import cache
from itertools import accumulate
from typing import Any, ClassVar

from kvport.decode.sampling import Scores
from kvport.server.bodies import ChatBody, CompletionBody, Json, OpenAIBody
from kvport.server.errors import as_refusal
from kvport.server.service import Service
from kvport.server.worker import Job
from kvport.text.chat.template import ChatTemplate
from kvport.text.chat.thinking import thinking_marks
from kvport.text.generation import Event, Result, cut_notice
from kvport.text.tokenizers import Tokenizer
from kvport.text.tools.syntax import ToolCall

_LOWEST_LOGPROB = -9999.0  # What OpenAI sends, as JSON has no infinity.
_ID_LENGTH = 9  # Mistral's templates take no other.
_ITEMS_AT_ONCE = 128
_MARK_TOKENS = 64  # At most, in a mark that opens thinking.

_json = json.JSONEncoder(separators=(",", ":")).encode


class Reply(ABC):
    """The answer to one request. A whole choice is made from all of its events, and a chunk alike from a few."""

    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, service: Service, job: Job, body: OpenAIBody) -> None:
        self._tokenizer = service.tokenizer
        self._label = cache(service.tokenizer.label)
        self._job = job
        self._with_logprobs = body.top is not None
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {"id": self.ID_PREFIX + secrets.token_hex(12), "created": int(time.time()), "model": service.name}

    async def whole(self) -> bytes:
        """Wait for the job, and return the whole JSON body."""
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
            texts.append("".join(json_pieces(self._choices(events, streamed=False)[0])))
            events.clear()
        head = _json(self._head | {"object": self.WHOLE, "usage": self._usage()})
        return f'{head[:-1]},"choices":[{",".join(texts)}]}}'.encode()

    async def chunks(self) -> AsyncIterator[str]:
        """Yield the server-sent events as the tokens come."""
        head = self._head | {"object": self.CHUNK}
        opening = f'data: {_json(head)[:-1]},"choices":['

        def frames(events: list[Event]) -> str:
            shown = events if self._with_logprobs else filter(_has_news, events)
            choices = [choice for event in shown for choice in self._choices([event], streamed=True)]
            return "".join([f"{opening}{_json(choice)}]}}\n\n" for choice in choices])

        try:
            async for events in self._job:
                if text := await asyncio.to_thread(frames, events) if self._is_large(events) else frames(events):
                    yield text
        except Exception as error:  # The status line has gone out.
            self._job.failure = as_refusal(error)
            yield _frame(self._job.failure.openai_body())
            return
        if self._with_usage:
            yield _frame(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _choices(self, events: list[Event], *, streamed: bool) -> list[Json]:
        """Shape some events of one choice. A stream takes a chunk for each tool call, and all else takes one."""
        index, result = events[-1].prompt_index, events[-1].result
        logprobs = self._logprobs(index, events) if self._with_logprobs else None
        contents = self._contents(index, events, streamed)
        choices = [{"index": index, **content, "logprobs": None, "finish_reason": None} for content in contents]
        choices[-1]["logprobs"] = logprobs
        if result:
            choices[-1] |= {"finish_reason": self._finish_reason(index, result)} | cut_notice(result)
        return choices

    def _usage(self) -> Json:
        prompt, cached, completion = self._job.usage()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _finish_reason(self, index: int, result: Result) -> str:
        return result.finish_reason

    def _is_large(self, events: list[Event]) -> bool:
        """Return whether shaping these events takes so long that it should run in a thread."""
        return False

    @abstractmethod
    def _contents(self, index: int, events: list[Event], streamed: bool) -> list[Json]:
        """Return the fields that hold the events' text, once for each chunk that they need."""

    @abstractmethod
    def _logprobs(self, index: int, events: list[Event]) -> Json:
        """Return the `logprobs` field for the events."""


class CompletionReply(Reply):
    """The answer of /v1/completions."""

    ID_PREFIX = "cmpl-"
    WHOLE = CHUNK = "text_completion"

    def __init__(self, service: Service, job: Job, body: CompletionBody) -> None:
        super().__init__(service, job, body)
        self._prompts, self._echo = body.prompts(), bool(body.echo)
        self._prompt_text = cache(self._decoded)
        self._echoed: set[int] = set()
        self._offsets: dict[int, int] = {}

    def _decoded(self, number: int) -> str:
        prompt = self._prompts[number]
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)

    def _is_large(self, events: list[Event]) -> bool:
        """Return whether these are a choice's first events, and there is work to do on all of its prompt."""
        return (self._echo or self._with_logprobs) and events[0].prompt_index not in self._echoed

    def _contents(self, index: int, events: list[Event], streamed: bool) -> list[Json]:
        text = "".join(event.text for event in events)
        if self._echo and index not in self._echoed:
            text = self._prompt_text(index // self._job.n) + text
        self._echoed.add(index)
        return [{"text": text}]

    def _logprobs(self, index: int, events: list[Event]) -> Json:
        entries = []
        if index not in self._offsets:
            self._offsets[index] = len(self._prompt_text(index // self._job.n))
            entries += self._prompt_entries(index, events[0].prompt_scores) if self._echo else []
        scored = list(_scored(events))
        if self._echo and events[-1].end_token:  # Evaluation harnesses count on one for each step.
            scored.append(events[-1].end_token)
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

    def _prompt_entries(self, index: int, scores: tuple[Scores, ...]) -> list[tuple[int, Scores | None, int]]:
        ids, text = self._job.generations[index].prompt_ids, self._prompt_text(index // self._job.n)
        decoder = self._tokenizer.stream()
        is_added = not text or (ids[:1] == self._tokenizer.prefix_ids and not text.startswith(self._label(ids[0])))
        lengths = [0 if is_added and number == 0 else len(decoder.push(token)) for number, token in enumerate(ids)]
        return list(zip(ids, [None, *scores], accumulate(lengths[:-1], initial=0), strict=True))

    def _by_label(self, token: int, scores: Scores) -> dict[str, float]:
        best: dict[str, float] = {}
        for one, logprob in (*scores.top, (token, scores.chosen)):
            best.setdefault(self._label(one), _finite(logprob))
        return best


class ChatReply(Reply):
    """The answer of /v1/chat/completions."""

    ID_PREFIX = "chatcmpl-"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, service: Service, job: Job, body: ChatBody) -> None:
        super().__init__(service, job, body)
        self._entries = TokenEntries(service.tokenizer)
        self._roles = {index: {"role": "assistant"} for index in range(job.n)}
        is_split = body.splits_thinking(service.reasoning)
        self._openings = dict.fromkeys(range(job.n), "" if is_split else _opened_thinking(service, job))
        self._call_counts = [0] * job.n
        self._custom_tools = body.custom_tools()
        self._calls_field = "function_call" if body.functions else "tool_calls"

    def _contents(self, index: int, events: list[Event], streamed: bool) -> list[Json]:
        reasoning, content = "".join(event.reasoning for event in events), "".join(event.text for event in events)
        content = self._openings.pop(index, "") + content
        message: Json = {"content": content} | ({"reasoning_content": reasoning} if reasoning else {})
        calls = [self._tool_call(call) for event in events for call in event.calls]
        first_number = self._call_counts[index]
        self._call_counts[index] += len(calls)
        if not streamed:
            called = {"content": content or None} | self._calling(calls) if calls else {}
            return [{"message": self._roles.pop(index) | message | called}]
        deltas = [self._calling([{"index": number, **call}]) for number, call in enumerate(calls, first_number)]
        deltas = [*([message] if content or reasoning else []), *deltas, {}] if calls else [message]
        return [{"delta": self._roles.pop(index, {}) | delta} for delta in deltas]

    def _tool_call(self, call: ToolCall) -> Json:
        if call.name in self._custom_tools:
            return {"id": new_call_id(), "type": "custom", "custom": {"name": call.name, "input": custom_input(call)}}
        function = {"name": call.name, "arguments": arguments_text(call)}
        return {"id": new_call_id(), "type": "function", "function": function}

    def _calling(self, calls: list[Json]) -> Json:
        """Put calls into a message. A request with `functions`, the older form of tools, gets its one call bare."""
        return {self._calls_field: calls if self._calls_field == "tool_calls" else calls[0]["function"]}

    def _finish_reason(self, index: int, result: Result) -> str:
        is_call = self._call_counts[index] and result.finish_reason == "stop"
        return self._calls_field if is_call else result.finish_reason

    def _logprobs(self, index: int, events: list[Event]) -> Json:
        return {"content": self._entries.of(events)}


class TokenEntries:
    """Writes log-probabilities in the shape that chat completions and responses share."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._spelling = cache(lambda token: (tokenizer.label(token), tuple(tokenizer.token_bytes(token))))

    def of(self, events: list[Event]) -> list[Json]:
        """Return an entry for each of the events that has a token and its scores."""
        return [
            self._entry(token, scores.chosen) | {"top_logprobs": [self._entry(*one) for one in scores.top]}
            for token, scores in _scored(events)
        ]

    def _entry(self, token: int, logprob: float) -> Json:
        label, data = self._spelling(token)
        return {"token": label, "logprob": _finite(logprob), "bytes": data}


def _opened_thinking(service: Service, job: Job) -> str:
    """Return the prompt's own opening of thinking that stays in the content. Clients find thinking by its two marks."""
    marks = thinking_marks(ChatTemplate.of(service.info))
    end = service.tokenizer.decode(job.generations[0].prompt_ids[-_MARK_TOKENS:])
    return end[end.rindex(marks.opening) :] if marks and not marks.is_message and marks.is_open(end) else ""


def _has_news(event: Event) -> bool:
    return bool(event.text or event.reasoning or event.calls or event.result)


def _scored(events: list[Event]) -> Iterator[tuple[int, Scores]]:
    for event in events:
        if event.token_id is not None and event.logprob is not None:
            yield event.token_id, Scores(event.logprob, event.top)


def new_call_id() -> str:
    """Make a random id for a tool call."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))


def arguments_text(call: ToolCall) -> str:
    """Return a call's arguments as JSON text."""
    return json.dumps(call.arguments, ensure_ascii=False)


def custom_input(call: ToolCall) -> str:
    """Return the text of a custom tool's call, which the model wrote as a function's one argument."""
    return str(call.arguments.get("input", ""))


def _finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def json_pieces(value: Any) -> Iterator[str]:
    """Yield a value's JSON, with long lists in several pieces: no other thread runs while one is encoded."""
    if isinstance(value, dict) and value:
        for number, (key, item) in enumerate(value.items()):
            yield f"{',' if number else '{'}{_json(key)}:"
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, list) and value:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            yield ("," if start else "[") + _json(value[start : start + _ITEMS_AT_ONCE])[1:-1]
        yield "]"
    else:
        yield _json(value)


def _frame(body: Json) -> str:
    return f"data: {_json(body)}\n\n"
