"""Turns the samples of one `kvport run` into text and into a record."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvport.text.generation import Event, Result
    from kvport.text.tokenizers import Tokenizer

SEPARATOR = "-" * 15 + "\n"


@dataclass
class Sample:
    """One prompt, and the events of one continuation of it."""

    prompt: str
    prompt_ids: list[int]
    events: list[Event] = field(default_factory=list)

    @property
    def result(self) -> Result | None:
        """The finished sample, or None while it is being generated."""
        return self.events[-1].result if self.events else None

    def record(self) -> dict[str, Any]:
        """Return the finished sample's entry in the JSON record."""
        from kvport.text.generation import cut_notice

        result = self.result
        assert result is not None
        count = len(result.token_ids)
        return {
            "prompt": self.prompt,
            "completion": result.text,
            "token_ids": result.token_ids,
            "finish_reason": result.finish_reason,
            "seed": result.seed,
            "prompt_tokens": result.prompt_tokens,
            "completion_tokens": count,
            "seconds": result.seconds,
            "tokens_per_second": count / result.seconds if result.seconds else 0.0,
        } | cut_notice(result)


class Transcript:
    """Puts the samples' text in order, although they are decoded as a batch. The first unfinished one is streamed."""

    def __init__(self, samples: list[Sample], tokenizer: Tokenizer, *, echo: bool, boundary: str) -> None:
        self._samples, self._tokenizer, self._echo, self._boundary = samples, tokenizer, echo, boundary
        self._current = self._events_shown = 0
        self._begun = False
        self._parts: list[str] = []

    @property
    def text(self) -> str:
        """All the text so far."""
        return "".join(self._parts)

    def advance(self) -> str:
        """Return the text that the events since the last call add."""
        start = len(self._parts)
        while self._current < len(self._samples) and (sample := self._samples[self._current]).events:
            if not self._events_shown:
                self._open(sample)
            self._add([event.text for event in sample.events[self._events_shown :]])
            self._events_shown = len(sample.events)
            if sample.result is None:
                break
            self._parts.append("\n")
            self._current, self._events_shown, self._begun = self._current + 1, 0, False
        return "".join(self._parts[start:])

    def _open(self, sample: Sample) -> None:
        if self._current:
            self._parts.append(SEPARATOR)
        if self._echo and sample.prompt:
            self._add(
                list(map(self._tokenizer.stream().push, sample.prompt_ids)) if self._boundary else [sample.prompt]
            )

    def _add(self, pieces: list[str]) -> None:
        for piece in filter(None, pieces):
            self._parts.append(self._boundary + piece if self._begun else piece)
            self._begun = True
