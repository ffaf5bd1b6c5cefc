"""Turns one prompt's generation into the events and the result that every interface reads."""

from __future__ import annotations

import time
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

from kvport.decode.sampling import Scores, TokenCandidate
from kvport.decode.sequence import FinishReason, Output, Sequence
from kvport.text.answer import AnswerReader

if TYPE_CHECKING:
    from kvport.text.prompts import EncodedPrompt
    from kvport.text.tokenizers import Tokenizer
    from kvport.text.tools.syntax import ToolCall

_OVERFLOW_NOTICES = {
    "slide": "The context is full, so each new token now reruns the whole window. "
    "Overflow `shift` is faster: it drops the older half once.",
    "shift": "The context is full, so older text is being dropped, half a context at a time.",
}


@dataclass(frozen=True)
class Result:
    """What one prompt gave. `text` and `token_ids` hold neither the prompt nor the end token."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    seed: int
    """The seed that was used. docs/python.md says when it is sure to give this result again."""
    prompt_tokens: int
    reused_tokens: int
    """The prompt's tokens that were already in a cache."""
    seconds: float
    first_token_seconds: float
    notices: tuple[str, ...] = ()
    dropped_tokens: int = 0
    """The prompt's tokens that the model did not see, as the prompt is longer than the context."""


class Event(NamedTuple):
    """One new token of the prompt numbered `prompt_index` or, last of all, its result."""

    prompt_index: int
    token_id: int | None
    """None on the last event."""
    text: str
    """What can be shown now. Half a character, or the possible start of a stop string, comes with a later event."""
    logprob: float | None = None
    top: tuple[TokenCandidate, ...] = ()
    notice: str | None = None
    result: Result | None = None
    reasoning: str = ""
    """A chat answer's thinking, where it is kept out of `text`."""
    calls: tuple[ToolCall, ...] = ()
    """On the last event: a chat answer's tool calls."""
    prompt_scores: tuple[Scores, ...] = ()
    """On the first event, if the prompt was scored: the scores of each of its tokens but the first."""
    end_token: tuple[int, Scores] | None = None
    """On the last event, with `top`: the token that ended the text, and its scores."""


class Generation:
    """Turns a sequence's new tokens into events, and ends at a stop string. It changes nothing in the sequence."""

    def __init__(self, sequence: Sequence, prompt: EncodedPrompt, tokenizer: Tokenizer, prompt_index: int = 0) -> None:
        self.sequence = sequence
        self.prompt_ids = prompt.ids
        self.reused_tokens = 0
        self._index = prompt_index
        self._decoder = tokenizer.stream(prompt.ids)
        self._reader = AnswerReader(prompt.form, prompt.settings.stop)
        self._token_ids: list[int] = []
        self._pieces: list[str] = []
        self._dropped = len(prompt.ids) - sequence.window_length
        self._overflow = prompt.settings.overflow
        self._notices: tuple[str, ...] = ()

    @property
    def token_count(self) -> int:
        """How many tokens have become events."""
        return len(self._token_ids)

    def drain(self) -> list[Event]:
        """Make the events for the tokens since the last call. Raises what the sequence failed with."""
        is_first, output = not self._token_ids, self.sequence.output(len(self._token_ids))
        if output.error is not None:
            raise output.error
        self.reused_tokens = output.reused
        notice, events = self._new_notice(output) if output.overflowed else None, []
        for token, scores in zip_longest(output.tokens, output.scores):
            events.append(self._token_event(token, scores))
            if self._reader.stopped:
                break
        if reason := "stop" if self._reader.stopped else output.finish_reason:
            events.append(self._last_event(output, reason))
        if events and (notice or is_first):
            events[0] = events[0]._replace(notice=notice, prompt_scores=tuple(output.prompt_scores) if is_first else ())
        return events

    def _new_notice(self, output: Output) -> str | None:
        """Say, once, that text has left the context."""
        if self._notices or not (output.tokens or output.finish_reason):
            return None
        notice = _OVERFLOW_NOTICES[self._overflow]
        if self._dropped:
            notice = f"{describe_cut(len(self.prompt_ids), self._dropped)} {notice}"
        self._notices = (notice,)
        return notice

    def _token_event(self, token: int, scores: Scores | None) -> Event:
        reasoning, text, calls = self._reader.push(self._decoder.push(token), False)
        self._token_ids.append(token)
        self._pieces.append(text)
        logprob, top = scores or (None, ())
        return Event(self._index, token, text, logprob, top, None, None, reasoning, tuple(calls))

    def _last_event(self, output: Output, reason: FinishReason) -> Event:
        now, end_token = time.perf_counter(), None if self._reader.stopped else output.end_token
        reasoning, text, calls = self._reader.push(self._decoder.flush(), True, cut_short=reason == "length")
        result = Result(
            text="".join(self._pieces) + text,
            token_ids=self._token_ids,
            finish_reason="stop" if self._reader.stopped else reason,
            seed=self.sequence.seed,
            prompt_tokens=len(self.prompt_ids),
            reused_tokens=output.reused,
            seconds=now - output.started,
            first_token_seconds=(output.first_token_at or now) - output.started,
            notices=self._notices,
            dropped_tokens=self._dropped,
        )
        return Event(
            self._index, None, text, result=result, reasoning=reasoning, calls=tuple(calls), end_token=end_token
        )


def describe_cut(prompt_tokens: int, dropped_tokens: int) -> str:
    """Tell the user that the model did not see the start of a prompt."""
    return (
        f"The prompt is longer than the context, so {dropped_tokens:,} of its {prompt_tokens:,} tokens were dropped "
        "from its start."
    )


def cut_notice(result: Result) -> dict[str, str]:
    """Make the `notice` field of a JSON answer, which only one to a prompt that was cut has."""
    return {"notice": describe_cut(result.prompt_tokens, result.dropped_tokens)} if result.dropped_tokens else {}
