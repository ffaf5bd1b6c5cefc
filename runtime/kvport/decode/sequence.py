"""Holds the state of one sequence of token ids, from its prompt to its end."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import numpy as np

from kvport.decode.processors import Processor, processors_for
from kvport.decode.prompt_lookup import PromptLookup
from kvport.decode.sampling import Sampler, Scores, generator_for, score
from kvport.decode.scoring import score_next
from kvport.format.manifest import Manifest
from kvport.settings import Overflow, Settings
from kvport_common.errors import KvportError

if TYPE_CHECKING:
    from kvport.cache.base import Cache, Slot

FinishReason = Literal["length", "stop"]


class Constraint(Processor, Protocol):
    """A processor that can also end the text, as a JSON schema does."""

    @property
    def finished(self) -> bool:
        """Whether the text is complete, and no token may follow."""

    @property
    def dropped_last(self) -> bool:
        """Whether the latest token ended the text and is no part of it, like an end token."""


class SequenceGroup:
    """The sequences of one request: what they have in common, prepared once.

    With `top`, each token gets its log-probability and that many best candidates. With `score_prompt`, so do the
    prompt's tokens.
    """

    def __init__(
        self,
        info: Manifest,
        settings: Settings,
        *,
        owner: Hashable = None,
        reuse: bool = False,
        reproducible: bool = False,
        top: int | None = None,
        score_prompt: bool = False,
    ) -> None:
        require_overflow(settings.overflow, info)
        self.info = info
        self.settings = settings
        self.owner = owner
        """A cached prefix serves only sequences whose owner equals that of the sequence that computed it."""
        self.reuse = reuse
        """Whether they may use what finished sequences left in the cache, and leave their own."""
        self.reproducible = reproducible
        """Whether their logits must be the same to the last bit, whatever is cached or runs beside them."""
        self.top = top
        self.score_prompt = score_prompt
        own_ends = () if settings.ignore_eos and not settings.constrained else info.eos_ids
        self.end_ids = frozenset((*own_ends, *settings.stop_token_ids))
        self.processors = list(processors_for(settings, self.end_ids))

    def start(
        self, prompt: list[int], seed: int, *, constraint: Constraint | None = None, start_length: int = 0
    ) -> Sequence:
        """Make a sequence for an engine. `shift` keeps the prompt's first `start_length` tokens in front."""
        return Sequence(self, prompt, seed, constraint, start_length)


class Output(NamedTuple):
    """What a sequence has produced, for the layers above to read."""

    tokens: list[int]
    scores: list[Scores]
    """Those of `tokens`, if the group asked for any."""
    prompt_scores: list[Scores]
    """Those of the prompt's tokens after the first."""
    end_token: tuple[int, Scores] | None
    finish_reason: FinishReason | None
    error: Exception | None
    overflowed: bool
    """Whether the model no longer sees the start of the text."""
    reused: int
    started: float
    first_token_at: float


class Sequence:
    """Holds the tokens so far and the window of them that the model sees, and samples the next."""

    _sampler: Sampler

    def __init__(
        self, group: SequenceGroup, prompt: list[int], seed: int, constraint: Constraint | None, start_length: int
    ) -> None:
        self.group = group
        self.settings = settings = group.settings
        self.seed = seed
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.window_start = 0
        """Where the tokens that the model sees begin. Under `shift`, it sees the start tokens in front of them."""
        self.scores: list[Scores] = []
        self.end_token: tuple[int, Scores] | None = None
        self.prompt_scores: list[Scores] = []
        """The scores of the prompt's tokens after the first."""
        self.unscored = len(prompt) - 1 if group.score_prompt else 0
        """How many of the prompt's tokens are still to be scored."""
        self.reused = 0
        """How many of the prompt's tokens came from the prefix cache."""
        self.started = self.first_token_at = 0.0
        self.finish_reason: FinishReason | None = None if settings.max_new_tokens else "length"
        self.error: Exception | None = None

        self._context = sys.maxsize if settings.overflow == "continue" else group.info.context_length
        self._start_length = start_length
        self._start_tokens: list[int] = []
        self._end = len(prompt) + settings.max_new_tokens
        if settings.overflow == "stop":
            self._end = min(self._end, max(self._context, len(prompt) + 1))
        self._constraint = constraint
        self.lookup: PromptLookup | None = None
        """None where no draft tokens may be proposed."""
        self._fit_window()

    def begin(self) -> None:
        """Build the sampler and the lookup table. They wait for a place in the batch, as both grow with the prompt."""
        self.started = time.perf_counter()
        processors = [make(self.tokens) for make in self.group.processors]
        self._sampler = Sampler(self.settings, generator_for(self.seed, self.tokens), processors, self._constraint)
        if self.settings.speculate and self.group.info.can_speculate:
            self.lookup = PromptLookup(self.tokens[self.window_start :])

    def release(self) -> None:
        """Free what `begin` built."""
        del self._sampler
        self.lookup = self._constraint = None

    def output(self, since: int = 0) -> Output:
        """Report the generated tokens after the first `since`, and how the sequence stands."""
        return Output(  # By position, which takes half the time, on every token.
            self.tokens[self.prompt_length + since :],
            self.scores[since:],
            self.prompt_scores,
            self.end_token,
            None if self.unscored else self.finish_reason,
            self.error,
            self.window_start > 0,
            self.reused,
            self.started,
            self.first_token_at,
        )

    @property
    def done(self) -> bool:
        """Whether it has finished or failed."""
        return (self.finish_reason is not None and not self.unscored) or self.error is not None

    @property
    def window_length(self) -> int:
        """How many tokens the model sees."""
        return len(self._start_tokens) + len(self.tokens) - self.window_start

    @property
    def remaining(self) -> int:
        """The most tokens that may still come."""
        return self._end - len(self.tokens)

    @property
    def draft_room(self) -> int:
        """How many draft tokens the context and the token limit allow."""
        return min(self.remaining - 1, self._context - self.window_length)

    def window(self, position: int = 0) -> list[int]:
        """Return the tokens that the model sees, from `position` on."""
        if not self._start_tokens:
            return self.tokens[self.window_start + position :]
        return (
            self._start_tokens[position:]
            + self.tokens[self.window_start + max(position - len(self._start_tokens), 0) :]
        )

    def preview_sampler(self) -> Callable[[np.ndarray], int]:
        """Return a function that samples draft tokens with this sequence's next random numbers."""
        return self._sampler.preview()

    def score_prompt(self, cache: Cache, slot: Slot) -> int:
        """Prefill and score some more of the prompt. Return how many tokens that was."""
        scores = score_next(cache, slot, self.tokens, len(self.prompt_scores) + 1, self.group.top or 0)
        self.prompt_scores += scores
        self.unscored -= len(scores)
        return len(scores)

    def advance(self, logits: np.ndarray) -> int:
        """Sample the next token from the logits at the last one, and append it unless it is an end token."""
        token = self._sampler.choose(logits)
        self.first_token_at = self.first_token_at or time.perf_counter()
        if token in self.group.end_ids or (self._constraint is not None and self._constraint.dropped_last):
            self.end_token = None if self.group.top is None else (token, score(logits, token, self.group.top))
            self.finish_reason = "stop"
            return token
        self.tokens.append(token)
        if self.group.top is not None:
            self.scores.append(score(logits, token, self.group.top))
        if self.lookup is not None:
            self.lookup.push(token)
        if self._constraint is not None and self._constraint.finished:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self._end:
            self.finish_reason = "length"
        else:
            self._fit_window()
        return token

    def _fit_window(self) -> None:
        """Move the window forward once it has outgrown the context, as the `overflow` setting says."""
        if self.window_length <= self._context:
            return
        kept = self._context
        if self.settings.overflow != "slide":
            kept = (self._context + 1) // 2
            self._start_tokens = self.tokens[: min(self._start_length, kept - 1)]
        self.window_start = len(self.tokens) - kept + len(self._start_tokens)


def require_overflow(overflow: Overflow, info: Manifest) -> None:
    """Refuse an `overflow` setting that the model cannot follow."""
    if overflow == "continue" and not info.unbounded:
        raise KvportError(
            "overflow cannot be 'continue' for this model: that takes one with no limit on positions and only "
            f"fixed-size state, and this one ends at {info.context_length:,} tokens. Use shift, slide or stop."
        )
