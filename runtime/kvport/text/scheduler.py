"""Generations on one engine."""

from collections.abc import Iterator

from kvport.decode.engine import Engine
from kvport.decode.sequence import Sequence
from kvport.text.generation import Event, Generation

Outcome = list[Event] | Exception


def is_last(outcome: Outcome) -> bool:
    """Whether a generation ends with this outcome, by failing or with its result."""
    return isinstance(outcome, Exception) or bool(outcome and outcome[-1].result)


class Scheduler:
    """Steps an engine, and frees a place as soon as its text ends. For one thread at a time."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._generations: dict[Sequence, Generation] = {}

    def __len__(self) -> int:
        return len(self._generations)

    def add(self, generation: Generation) -> None:
        self._generations[generation.sequence] = generation
        self.engine.add(generation.sequence)

    def remove(self, generation: Generation) -> None:
        if self._generations.pop(generation.sequence, None) is not None:
            self.engine.remove(generation.sequence)

    def clear(self) -> None:
        for generation in list(self._generations.values()):
            self.remove(generation)

    def step(self) -> list[tuple[Generation, Outcome]]:
        """Each generation that moved, with its new events or what it failed with."""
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
