"""Writes a job's events as a response: its output items, and the server-sent events that build them."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from itertools import count

from kvport.server.errors import as_refusal
from kvport.server.replies import TokenEntries, arguments_text, custom_input, json_pieces, new_call_id
from kvport.server.responses.body import ResponsesBody
from kvport.server.service import Service
from kvport.server.worker import Job
from kvport.text.chat.messages import Json
from kvport.text.generation import Event, Result, cut_notice
from kvport.text.tools.syntax import ToolCall


@dataclass
class _OpenText:
    """The item that is being written: thinking, or a message."""

    item: Json
    part_type: str
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    def part(self) -> Json:
        extras = {"annotations": [], "logprobs": self.logprobs} if self.part_type == "output_text" else {}
        return {"type": self.part_type, "text": "".join(self.pieces), **extras}


class ResponseReply:
    """The answer of /v1/responses. A whole one is what a stream's last event holds, so the same code builds both."""

    def __init__(self, service: Service, job: Job, body: ResponsesBody) -> None:
        self._job = job
        self._entries = TokenEntries(service.tokenizer)
        self._custom_tools = body.custom_tools()
        self._output: list[Json] = []
        self._open: _OpenText | None = None
        self._unsent_logprobs: list[Json] = []
        self._tokens = self._reasoning_tokens = 0
        self._numbers = count()
        self._response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": service.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            "store": False,
            "previous_response_id": None,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "metadata": body.metadata or {},
            "text": {"format": {"type": "text"}},
        } | body.model_dump(
            include={"instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "text"},
            exclude_none=True,
            by_alias=True,
        )

    async def whole(self) -> bytes:
        """Wait for the job, and return the whole JSON body."""
        events = [event async for some in self._job for event in some]
        return await asyncio.to_thread(self._whole, events)

    def _whole(self, events: list[Event]) -> bytes:
        for event in events:
            for _ in self._updates(event):
                pass
        return "".join(json_pieces(self._response)).encode()

    async def chunks(self) -> AsyncIterator[str]:
        """Yield the server-sent events as the tokens come."""
        yield "".join(self._frame(_update(name, response=self._response)) for name in ("created", "in_progress"))
        try:
            async for events in self._job:
                if text := "".join(self._frame(update) for event in events for update in self._updates(event)):
                    yield text
        except Exception as error:  # The status line has gone out.
            failure = self._job.failure = as_refusal(error)
            code = "server_error" if failure.status >= 500 else "invalid_prompt"
            self._response |= {"status": "failed", "error": {"code": code, "message": str(failure)}}
            yield self._frame(_update("failed", response=self._response))

    def _frame(self, update: Json) -> str:
        numbered = update | {"sequence_number": next(self._numbers)}
        return f"event: {update['type']}\ndata: {json.dumps(numbered, separators=(',', ':'))}\n\n"

    def _updates(self, event: Event) -> Iterator[Json]:
        """Add one event to the response, and yield the stream's events for that."""
        self._tokens += event.token_id is not None
        self._unsent_logprobs += self._entries.of([event])
        if event.reasoning:
            self._reasoning_tokens, self._unsent_logprobs = self._tokens, []
            yield from self._write("reasoning_text", event.reasoning)
        is_cut_off = event.result and event.result.finish_reason != "stop" and self._output
        has_no_answer = event.result and not (event.result.text or event.calls or self._has_calls() or is_cut_off)
        if event.text or has_no_answer:
            yield from self._write("output_text", event.text)
        for call in event.calls:
            yield from self._call(call)
        if event.result:
            yield from self._finish(event.result)

    def _has_calls(self) -> bool:
        return any("call_id" in item for item in self._output)

    def _write(self, part_type: str, text: str) -> Iterator[Json]:
        if self._open is None or self._open.part_type != part_type:
            yield from self._close_text("completed")
            item = (
                {"id": _new_id("msg"), "type": "message", "role": "assistant", "content": []}
                if part_type == "output_text"
                else {"id": _new_id("rs"), "type": "reasoning", "summary": [], "content": []}
            )
            yield self._add(item)
            self._open = _OpenText(item, part_type)
            yield self._of_item("content_part.added", content_index=0, part=self._open.part())
        logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        self._open.pieces.append(text)
        self._open.logprobs += logprobs
        yield self._of_item(f"{part_type}.delta", content_index=0, delta=text, logprobs=logprobs)

    def _close_text(self, status: str) -> Iterator[Json]:
        if self._open is not None:
            text, self._open = self._open, None
            text.item["content"] = [part := text.part()]
            yield self._of_item(f"{text.part_type}.done", content_index=0, text=part["text"], logprobs=text.logprobs)
            yield self._of_item("content_part.done", content_index=0, part=part)
            yield self._done(status)

    def _call(self, call: ToolCall) -> Iterator[Json]:
        yield from self._close_text("completed")
        if call.name in self._custom_tools:
            kind, prefix, key, value = "custom_tool_call", "ctc", "input", custom_input(call)
        else:
            kind, prefix, key, value = "function_call", "fc", "arguments", arguments_text(call)
        item = {"id": _new_id(prefix), "type": kind, "call_id": new_call_id(), "name": call.name, key: ""}
        yield self._add(item)
        item[key] = value
        yield self._of_item(f"{kind}_{key}.delta", delta=value)
        yield self._of_item(f"{kind}_{key}.done", name=call.name, **{key: value})
        yield self._done("completed")

    def _finish(self, result: Result) -> Iterator[Json]:
        status = "completed" if result.finish_reason == "stop" else "incomplete"
        yield from self._close_text(status)
        prompt, cached, completion = self._job.usage()
        self._response |= cut_notice(result) | {
            "status": status,
            "incomplete_details": None if status == "completed" else {"reason": "max_output_tokens"},
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": completion,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": prompt + completion,
            },
        }
        yield _update(status, response=self._response)

    def _add(self, item: Json) -> Json:
        item["status"] = "in_progress"
        self._output.append(item)
        return _update("output_item.added", output_index=len(self._output) - 1, item=item)

    def _done(self, status: str) -> Json:
        self._output[-1]["status"] = status
        return _update("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _of_item(self, event_name: str, /, **fields: object) -> Json:
        return _update(event_name, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)


def _update(event_name: str, /, **fields: object) -> Json:
    """Make one event of the stream."""
    return {"type": f"response.{event_name}", **fields}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
