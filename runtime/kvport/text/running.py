"""Starts generations and runs them on an engine, for the library, the commands, `batch` and the server alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import groupby, product
from typing import TYPE_CHECKING, NamedTuple

from kvport.decode.engine import Engine
from kvport.decode.sampling import fresh_seed, nth_seed
from kvport.decode.sequence import Sequence, SequenceGroup
from kvport.format.manifest import Manifest
from kvport.settings import Settings
from kvport.text.generation import Event, Generation
from kvport.text.prompts import EncodedPrompt, PromptTooLongError, checked_ids, start_length

if TYPE_CHECKING:
    from kvport.text.constraints.matcher import GrammarConstraint
    from kvport.text.tokenizers import Tokenizer


class _Prepared(NamedTuple):
    """A prompt, with what was compiled once for all prompts of the same settings."""

    prompt: EncodedPrompt
    group: SequenceGroup
    constraint: GrammarConstraint | None


def start_generations(
    prompts: list[EncodedPrompt],
    tokenizer: Tokenizer,
    info: Manifest,
    *,
    n: int = 1,
    top: int | None = None,
    score_prompt: bool = False,
    reuse: bool = False,
    owner: Hashable = None,
    keep_batches: bool = False,
) -> Iterator[Generation]:
    """Check the prompts now, and give `n` generations of each, which are built as the iterator is read.

    `top` asks for the log-probabilities of the new tokens and of that many candidates, and `score_prompt` for those of
    the prompt too. With `reuse`, they share cached prefixes with other generations of the same `owner`. Other sequences
    cannot change the text of one with a seed, unless `keep_batches` is set.
    """
    prepared: list[_Prepared] = []
    for settings, alike in groupby(prompts, key=lambda prompt: prompt.settings):
        checked_ids(settings.logit_bias, info.vocab_size)
        reproducible = settings.seed is not None and not keep_batches
        group = SequenceGroup(
            info, settings, owner=owner, reuse=reuse, reproducible=reproducible, top=top, score_prompt=score_prompt
        )
        constraint = _constraint(settings, tokenizer, info)
        prepared += [_Prepared(prompt, group, constraint) for prompt in alike]
    if score_prompt and (longest := max(len(prompt.ids) for prompt in prompts)) > info.context_length:
        raise PromptTooLongError(f"{longest:,}", info.context_length)
    return _generations(prepared, n, tokenizer, info)


def _generations(prepared: list[_Prepared], n: int, tokenizer: Tokenizer, info: Manifest) -> Iterator[Generation]:
    """Build each generation. Its seed depends only on the request's, and on how often its prompt came before."""
    drawn, repeats = fresh_seed(), Counter[tuple[int, ...]]()
    for index, ((prompt, group, constraint), _) in enumerate(product(prepared, range(n))):
        settings, key = prompt.settings, tuple(prompt.ids)
        sequence = group.start(
            prompt.ids,
            nth_seed(drawn if settings.seed is None else settings.seed, repeats[key]),
            constraint=constraint and constraint.fork(),
            start_length=start_length(prompt.ids, tokenizer, info) if settings.overflow == "shift" else 0,
        )
        repeats[key] += 1
        yield Generation(sequence, prompt, tokenizer, index)


def _constraint(settings: Settings, tokenizer: Tokenizer, info: Manifest) -> GrammarConstraint | None:
    if not settings.constrained:
        return None
    from kvport.text.constraints.grammar import grammar_of
    from kvport.text.constraints.matcher import (
        GrammarConstraint,  # Other generations do not wait for llguidance's import.
    )

    end_ids = [*info.eos_ids, *settings.stop_token_ids]
    return GrammarConstraint(tokenizer, grammar_of(settings), end_ids, info.vocab_size)


Outcome = list[Event] | Exception
"""What one step gave a generation: its new events, or what it failed with."""


def is_last(outcome: Outcome) -> bool:
    """Return whether a generation ends with this outcome, by failing or with its result."""
    return isinstance(outcome, Exception) or bool(outcome and outcome[-1].result)


class GenerationLoop:
    """Steps an engine, and turns the new tokens of its sequences into events. It is for one thread at a time.

    The engine knows only token ids, so this removes a sequence whose text has reached a stop string.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._generations: dict[Sequence, Generation] = {}

    def __len__(self) -> int:
        return len(self._generations)

    def add(self, generation: Generation) -> None:
        """Queue a generation on the engine."""
        self._generations[generation.sequence] = generation
        self.engine.add(generation.sequence)

    def remove(self, generation: Generation) -> None:
        """Stop a generation and free its place, if it is still there."""
        if self._generations.pop(generation.sequence, None) is not None:
            self.engine.remove(generation.sequence)

    def clear(self) -> None:
        """Stop all generations."""
        for generation in list(self._generations.values()):
            self.remove(generation)

    def step(self) -> list[tuple[Generation, Outcome]]:
        """Step the engine once, and return each generation that advanced with its outcome."""
        generations = [self._generations[sequence] for sequence in self.engine.step()]
        return [(generation, self._outcome(generation)) for generation in generations]

    def run(self, generations: Iterator[Generation]) -> Iterator[tuple[Generation, Outcome]]:
        """Step until all are over, taking each from `generations` only when there is a place for it."""
        while True:
            while len(self) < self.engine.batch_size and (generation := next(generations, None)):
                self.add(generation)
            if not self:
                return
            yield from self.step()

    def _outcome(self, generation: Generation) -> Outcome:
        outcome: Outcome
        try:
            outcome = generation.drain()
        except Exception as error:
            outcome = error
        if is_last(outcome):
            self.remove(generation)
        return outcome
