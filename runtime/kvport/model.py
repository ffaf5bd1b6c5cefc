"""Defines `Model`, the Python interface to a loaded file."""

import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any

import numpy as np

from kvport.cache.base import Cache
from kvport.decode.factory import EngineFactory
from kvport.decode.sampling import LogitsError
from kvport.decode.scoring import ScoringWindows
from kvport.format.manifest import Manifest
from kvport.settings import Settings
from kvport.text.generation import Event, Generation, Result
from kvport.text.prompts import EncodedPrompt, Prompt, checked_ids, encode_prompt, prompt_ids, start_length
from kvport.text.running import GenerationLoop, start_generations
from kvport.text.tokenizers import Tokenizer, load_tokenizer
from kvport_common.errors import KvportError


class Model:
    """Generates and scores text. Threads may share it: each call has a cache of its own while it runs.

    `**settings` are the fields of `Settings`. One that is left out, or None, takes the file's default.
    """

    def __init__(self, engines: EngineFactory, tokenizer: Tokenizer | None = None) -> None:
        self._engines = engines
        self._idle: list[GenerationLoop] = []
        self.info: Manifest = engines.info
        self.device: str = engines.device
        self.notices: list[str] = list(engines.notices)
        self.tokenizer: Tokenizer = tokenizer or load_tokenizer(self.info.tokenizer)

    def generate(self, prompt: Prompt, **settings: Any) -> Result:
        """Continue `prompt`, which is text or token ids."""
        return self.generate_batch([prompt], **settings)[0]

    def generate_batch(self, prompts: Iterable[Prompt], **settings: Any) -> list[Result]:
        """Continue the prompts together, and return their results in order. A repeated prompt is a new sample."""
        results = {event.prompt_index: event.result for event in self.events(prompts, **settings) if event.result}
        return [results[index] for index in range(len(results))]

    def stream(self, prompt: Prompt, **settings: Any) -> Iterator[str]:
        """Yield the text of `generate` in pieces, as they come. A prompt that is cut to fit the context warns."""
        return _texts(self.events([prompt], **settings))

    def events(
        self, prompts: Iterable[Prompt], *, top: int | None = None, reuse: bool = False, **settings: Any
    ) -> Generator[Event, None, None]:
        """Yield every new token of every prompt as it comes, and after each prompt's last token its result.

        With `top`, events carry the token's log-probability and that many best candidates. With `reuse`, a prompt that
        starts like the text of an earlier such call is prefilled only from where they differ. Closing the iterator
        stops the generation.
        """
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise KvportError("Give a list of prompts here, or use generate for a single one.")
        if top is not None and (not isinstance(top, int) or top < 0):
            raise KvportError(f"top cannot be {top!r}: it should be a number of candidates, from 0.")
        resolved = Settings.resolve(self.info.defaults, **settings)
        encoded = [encode_prompt(prompt, resolved, self.tokenizer, self.info) for prompt in prompts]
        return self.events_of(encoded, top=top, reuse=reuse)

    def events_of(self, prompts: list[EncodedPrompt], **options: Any) -> Generator[Event, None, None]:
        """Do what `events` does for prompts that are encoded already. It takes the options of `start_generations`."""
        return self._run(start_generations(prompts, self.tokenizer, self.info, **options))

    def logits(self, ids: Iterable[int]) -> np.ndarray:
        """Return what the original model's forward pass gives for `ids`: float32, [len(ids), vocabulary]."""
        checked = checked_ids(ids, self.info.vocab_size)
        if not 0 < len(checked) <= self.info.context_length:
            raise KvportError(
                f"This model takes 1 to {self.info.context_length:,} token ids at once, and got {len(checked):,}."
            )
        cache = self.new_cache()
        logits = np.asarray(cache.extend([cache.add()], [checked], 0)[0], np.float32)
        if not np.isfinite(logits.max(axis=-1)).all():
            raise LogitsError
        return logits

    def score(self, prompt: Prompt) -> list[float]:
        """Return the log-probability of each token after the first. A long prompt takes half-overlapping windows."""
        ids, context = prompt_ids(prompt, self.tokenizer, self.info), self.info.context_length
        windows = ScoringWindows.within(context, context, None, start_length(ids, self.tokenizer, self.info))
        return [logprob for _, logprob in windows.logprobs(self.new_cache(), ids) if logprob is not None]

    def new_cache(self) -> Cache:
        """Open an empty cache, for kvport's own layers that run passes themselves."""
        return self._engines.new_cache()

    def _run(self, generations: Iterator[Generation]) -> Generator[Event, None, None]:
        """Run generations on the idle engine, or on a new one if another call has that."""
        try:
            loop = self._idle.pop()
        except IndexError:
            loop = GenerationLoop(self._engines.new_engine())
        # After any other exception, such as Ctrl-C in the middle of a step, the cache is not trusted again.
        with suppress(GeneratorExit):
            for _, outcome in loop.run(generations):
                if isinstance(outcome, Exception):
                    raise outcome
                yield from outcome
        loop.clear()
        self._idle[:] = [loop]


def _texts(events: Generator[Event, None, None]) -> Iterator[str]:
    with closing(events):
        for number, event in enumerate(events):
            if number == 0 and event.notice:  # Plain text has no other place to say that the prompt was cut.
                warnings.warn(event.notice, stacklevel=2)
            if event.text:
                yield event.text
