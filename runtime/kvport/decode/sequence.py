"""One sequence of token ids, from its prompt to its end."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

from kvport.decode.lookup import Lookup
from kvport.decode.processors import Processor
from kvport.decode.sampling import Sampler, Scores, score
from kvport.decode.scoring import score_next
from kvport.decode.seeds import fresh_seed, generator_for
from kvport.errors import KvportError
from kvport.format.manifest import Manifest
from kvport.settings import Overflow, Settings

if TYPE_CHECKING:
    from kvport.cache.base import Cache, Slot

FinishReason = Literal["length", "stop"]


class Constraint(Processor, Protocol):
    """A processor that can end the text, as a schema does."""

    @property
    def finished(self) -> bool: ...

    @property
    def dropped_last(self) -> bool:
        """The latest token ended the text and is no part of it, like an end token."""


class Sequence:
    """The tokens so far, the part of them that the model sees, and the choice of the next."""

    def __init__(
        self,
        info: Manifest,
        prompt: list[int],
        settings: Settings,
        *,
        schema: Constraint | None = None,
        top: int | None = None,
        reuse: bool = False,
        score_prompt: bool = False,
        start_length: int = 0,
    ) -> None:
        """The prompt's first `start_length` tokens are start tokens, which `shift` keeps in front."""
        require_overflow(settings.overflow, info)
        self.settings = settings
        self.seed = fresh_seed() if settings.seed is None else settings.seed
        self.reuse = reuse
        """Whether it may use what finished sequences left in the cache, and leaves its own."""
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.window_start = 0
        """Where the tokens that the model sees begin, but for any start tokens."""
        self.scores: list[Scores] = []
        self.end_token: tuple[int, Scores] | None = None
        self.prompt_scores: list[Scores] = []
        """Of each token after the first."""
        self.unscored = len(prompt) - 1 if score_prompt else 0
        self.reused = 0
        self.started = self.first_token_at = 0.0
        self.finish_reason: FinishReason | None = None if settings.max_new_tokens else "length"
        self.error: Exception | None = None

        self._context = sys.maxsize if settings.overflow == "continue" else info.context_length
        self._start_length = start_length
        self._head: list[int] = []
        self._end = len(prompt) + settings.max_new_tokens
        if settings.overflow == "stop":
            self._end = min(self._end, max(self._context, len(prompt) + 1))
        own_ends = () if settings.ignore_eos and schema is None else info.eos_ids
        self._eos_ids = frozenset((*own_ends, *settings.stop_token_ids))
        self._schema = schema
        self._top = top
        self._sampler = Sampler(settings, prompt, generator_for(self.seed, prompt), schema, self._eos_ids)
        self._fit_window()
        self.lookup = Lookup(prompt[self.window_start :]) if settings.speculate and info.can_speculate else None
        """None where nothing may be guessed."""

    @property
    def done(self) -> bool:
        return (self.finish_reason is not None and not self.unscored) or self.error is not None

    @property
    def window_length(self) -> int:
        return len(self._head) + len(self.tokens) - self.window_start

    @property
    def remaining(self) -> int:
        """The most tokens that may still come."""
        return self._end - len(self.tokens)

    @property
    def room(self) -> int:
        """How many guesses the context and the token limit allow."""
        return min(self.remaining - 1, self._context - self.window_length)

    def window(self, position: int = 0) -> list[int]:
        """The tokens that the model sees, from `position` on."""
        return self._head[position:] + self.tokens[self.window_start + max(position - len(self._head), 0) :]

    def rehearse(self) -> Callable[[np.ndarray], int]:
        return self._sampler.rehearse()

    def score_prompt(self, cache: Cache, slot: Slot) -> int:
        """Read and score some more of the prompt. Gives how many tokens that was."""
        scores = score_next(cache, slot, self.tokens, len(self.prompt_scores) + 1, self._top or 0)
        self.prompt_scores += scores
        self.unscored -= len(scores)
        return len(scores)

    def advance(self, logits: np.ndarray) -> int:
        """Choose the next token from the logits at the last one. An end token is not kept."""
        token = self._sampler.choose(logits)
        self.first_token_at = self.first_token_at or time.perf_counter()
        if token in self._eos_ids or (self._schema is not None and self._schema.dropped_last):
            self.end_token = None if self._top is None else (token, score(logits, token, self._top))
            self.finish_reason = "stop"
            return token
        self.tokens.append(token)
        if self._top is not None:
            self.scores.append(score(logits, token, self._top))
        if self.lookup is not None:
            self.lookup.push(token)
        if self._schema is not None and self._schema.finished:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self._end:
            self.finish_reason = "length"
        else:
            self._fit_window()
        return token

    def _fit_window(self) -> None:
        if self.window_length <= self._context:
            return
        kept = self._context
        if self.settings.overflow != "slide":
            kept = (self._context + 1) // 2
            self._head = self.tokens[: min(self._start_length, kept - 1)]
        self.window_start = len(self.tokens) - kept + len(self._head)


def require_overflow(overflow: Overflow, info: Manifest) -> None:
    if overflow == "continue" and not info.unbounded:
        raise KvportError(
            "overflow cannot be 'continue' for this model: that takes one with no limit on positions and only "
            f"fixed-size state, and this one ends at {info.context_length:,} tokens. Use shift, slide or stop."
        )
