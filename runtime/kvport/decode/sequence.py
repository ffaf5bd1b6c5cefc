"""One sequence of token ids, from its prompt to its end."""

from __future__ import annotations

import time
from typing import Literal, Protocol

import numpy as np

from kvport.decode.processors import Processor
from kvport.decode.sampling import Sampler, Scores, score
from kvport.decode.seeds import fresh_seed, generator_for
from kvport.decode.speculation import TOKEN_COST, Lookup
from kvport.format.manifest import Manifest
from kvport.settings import Settings

FinishReason = Literal["length", "stop"]


class Constraint(Processor, Protocol):
    """A processor that can end the text, as a schema does."""

    @property
    def finished(self) -> bool: ...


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
    ) -> None:
        self.settings = settings
        self.seed = fresh_seed() if settings.seed is None else settings.seed
        self.reuse = reuse
        """Whether it may use what finished sequences left in the cache, and leaves its own."""
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.window_start = 0
        """The model sees `tokens[window_start:]`, from position 0."""
        self.scores: list[Scores] = []
        self.reused = 0
        self.started = self.first_token_at = 0.0
        self.finish_reason: FinishReason | None = None if settings.max_new_tokens else "length"
        self.error: Exception | None = None

        self._context = info.context_length
        self._end = len(prompt) + settings.max_new_tokens
        if settings.overflow == "stop":
            self._end = min(self._end, max(self._context, len(prompt) + 1))
        own_ends = () if settings.ignore_eos and schema is None else info.eos_ids
        self._eos_ids = frozenset((*own_ends, *settings.stop_token_ids))
        self._schema = schema
        self._top = top
        self._sampler = Sampler(settings, prompt, generator_for(self.seed, prompt), schema, self._eos_ids)
        self._fit_window()
        can_speculate = settings.speculate and info.cached and info.findings.incremental
        self._lookup = Lookup(prompt[self.window_start :], TOKEN_COST[info.precision]) if can_speculate else None

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def guess(self) -> list[int]:
        """Likely next tokens, as far as the context and the token limit have room for them."""
        if self._lookup is None:
            return []
        return self._lookup.guess(min(self._end - 1, self.window_start + self._context) - len(self.tokens))

    def advance(self, logits: np.ndarray) -> int:
        """Choose the next token from the logits at the last one. An end token is not kept."""
        token = self._sampler.choose(logits)
        self.first_token_at = self.first_token_at or time.perf_counter()
        if token in self._eos_ids:
            self.finish_reason = "stop"
            return token
        self.tokens.append(token)
        if self._top is not None:
            self.scores.append(score(logits, token, self._top))
        if self._lookup is not None:
            self._lookup.push(token)
        if self._schema is not None and self._schema.finished:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self._end:
            self.finish_reason = "length"
        else:
            self._fit_window()
        return token

    def _fit_window(self) -> None:
        if len(self.tokens) - self.window_start > self._context:
            kept = self._context if self.settings.overflow == "slide" else (self._context + 1) // 2
            self.window_start = len(self.tokens) - kept
