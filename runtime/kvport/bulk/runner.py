"""Generates the output lines for a block of records."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvport.bulk import output
from kvport.bulk.fields import own_prompt, own_settings
from kvport.bulk.source import InputBlock, InputRecord, read_block
from kvport.decode.factory import EngineFactory
from kvport.decode.sampling import nth_seed
from kvport.settings import Settings
from kvport.text.generation import Generation, cut_notice
from kvport.text.prompts import encode_prompt
from kvport.text.running import GenerationLoop, start_generations
from kvport.text.tokenizers import load_tokenizer
from kvport_common.errors import KvportError


@dataclass(frozen=True)
class JobSpec:
    """All that a process needs to take part in a job."""

    model: Path
    source: Path
    placement: dict[str, Any]
    """The arguments of `kvport.load`."""
    settings: Settings
    seed: int
    batch_size: int


class Runner:
    """Loads the model, and runs blocks on it.

    Each block gets a new engine, so its passes, and with them its rounding, are the same wherever it runs.
    """

    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self.engines = EngineFactory.load(spec.model, **spec.placement)
        self._info = self.engines.info
        self._tokenizer = load_tokenizer(self._info.tokenizer)

    def run(self, block: InputBlock) -> Iterator[bytes]:
        """Yield the block's output lines in order, each as soon as it and those before it are done."""
        records = read_block(self._spec.source, block)
        done: dict[int, bytes] = {}
        running: dict[Generation, int] = {}
        loop = GenerationLoop(self.engines.new_engine(self._spec.batch_size))
        outcomes = loop.run(self._generations(records, block.record, running, done))
        for index in range(len(records)):
            while index not in done and (advanced := next(outcomes, None)):
                generation, outcome = advanced
                record = records[running[generation]]
                if isinstance(outcome, Exception):
                    done[running.pop(generation)] = output.failed(record, str(outcome))
                elif result := outcome[-1].result:
                    answer = output.completed(record, result.text, result.finish_reason, **cut_notice(result))
                    done[running.pop(generation)] = answer
            yield done.pop(index)

    def _generations(
        self, records: list[InputRecord], first: int, running: dict[Generation, int], done: dict[int, bytes]
    ) -> Iterator[Generation]:
        """Yield each record's generation and note it in `running`, or put the record's error line in `done`."""
        for index, record in enumerate(records):
            try:
                generation = self._prepare(record, nth_seed(self._spec.seed, first + index))
            except KvportError as error:
                done[index] = output.failed(record, str(error))
            else:
                running[generation] = index
                yield generation

    def _prepare(self, record: InputRecord, seed: int) -> Generation:
        settings = Settings.resolve(dict(self._spec.settings) | {"seed": seed}, **own_settings(record))
        prompt = encode_prompt(own_prompt(record), settings, self._tokenizer, self._info)
        return next(start_generations([prompt], self._tokenizer, self._info, reuse=True, keep_batches=True))
