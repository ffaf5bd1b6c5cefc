"""The text of one sequence, as it grows."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from kvport.decode.sampling import TokenCandidate
from kvport.decode.sequence import FinishReason, Sequence
from kvport.text.stops import StopFilter

if TYPE_CHECKING:
    from kvport.text.tokenizers import Tokenizer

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
    """Gives this result again when its prompt runs alone."""
    prompt_tokens: int
    reused_tokens: int
    """The prompt's tokens that were already in a cache."""
    seconds: float
    first_token_seconds: float
    notices: tuple[str, ...] = ()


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


class Generation:
    """Turns a sequence's new tokens into events, and ends it at a stop string."""

    def __init__(self, sequence: Sequence, tokenizer: Tokenizer, prompt_index: int = 0) -> None:
        self.sequence = sequence
        self._index = prompt_index
        self._decoder = tokenizer.stream(sequence.tokens[:])
        self._stops = StopFilter(sequence.settings.stop)
        self._pieces: list[str] = []
        self._notices: tuple[str, ...] = ()

    @property
    def token_count(self) -> int:
        """How many tokens have become events."""
        return len(self._pieces)

    def drain(self) -> list[Event]:
        """The events since the last call. Raises what the sequence failed with."""
        sequence, events = self.sequence, []
        if sequence.error is not None:
            raise sequence.error
        for token in sequence.tokens[sequence.prompt_length + self.token_count :]:
            events.append(self._token_event(token))
            if self._stops.stopped:
                sequence.finish_reason = "stop"
                break
        if sequence.finish_reason is not None:
            events.append(self._last_event(sequence.finish_reason))
        return events

    def _token_event(self, token: int) -> Event:
        scores = self.sequence.scores
        logprob, top = scores[self.token_count] if scores else (None, ())
        text = self._stops.push(self._decoder.push(token))
        self._pieces.append(text)
        notice = None
        if self.sequence.window_start and not self._notices:
            notice = _OVERFLOW_NOTICES[self.sequence.settings.overflow]
            self._notices = (notice,)
        return Event(self._index, token, text, logprob, top, notice)

    def _last_event(self, reason: FinishReason) -> Event:
        sequence, now = self.sequence, time.perf_counter()
        text = self._stops.push(self._decoder.flush()) + self._stops.flush()
        result = Result(
            text="".join(self._pieces) + text,
            token_ids=sequence.tokens[sequence.prompt_length :][: self.token_count],
            finish_reason="stop" if self._stops.stopped else reason,
            seed=sequence.seed,
            prompt_tokens=sequence.prompt_length,
            reused_tokens=sequence.reused,
            seconds=now - sequence.started,
            first_token_seconds=(sequence.first_token_at or now) - sequence.started,
            notices=self._notices,
        )
        return Event(self._index, None, text, result=result)
