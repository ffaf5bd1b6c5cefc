"""One block of rows, generated."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvport.backend.session import Session
from kvport.bulk import records
from kvport.bulk.source import Block, Row, read_block
from kvport.cache import open_cache
from kvport.decode.engine import Engine
from kvport.decode.seeds import nth_seed
from kvport.errors import KvportError
from kvport.settings import Settings
from kvport.text.generation import Generation
from kvport.text.prompts import Messages, prepare, prompt_ids
from kvport.text.scheduler import Scheduler
from kvport.text.tokenizers import load_tokenizer


@dataclass(frozen=True)
class Plan:
    """All that a process needs to take part in a job."""

    model: Path
    source: Path
    placement: dict[str, Any]
    """The arguments of `Session`."""
    settings: Settings
    seed: int
    batch_size: int


class Runner:
    """Each block gets a new engine, so its passes, and with them its rounding, are the same wherever it runs."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.session = Session(plan.model, **plan.placement)
        self._info = self.session.manifest
        self._tokenizer = load_tokenizer(self._info.tokenizer)

    def run(self, block: Block) -> Iterator[bytes]:
        """The block's output lines, in order, each as soon as those before it are done."""
        rows = list(read_block(self._plan.source, block))
        done: dict[int, bytes] = {}
        running: dict[Generation, int] = {}
        scheduler = Scheduler(Engine(open_cache(self.session), self._info, batch_size=self._plan.batch_size))
        outcomes = scheduler.run(self._generations(rows, block.row, running, done))
        for index in range(len(rows)):
            while index not in done and (moved := next(outcomes, None)):
                generation, outcome = moved
                row = rows[running[generation]]
                if isinstance(outcome, Exception):
                    done[running.pop(generation)] = records.failed(row, str(outcome))
                elif result := outcome[-1].result:
                    done[running.pop(generation)] = records.completed(row, result.text, result.finish_reason)
            yield done.pop(index)

    def _generations(
        self, rows: list[Row], first: int, running: dict[Generation, int], done: dict[int, bytes]
    ) -> Iterator[Generation]:
        for index, row in enumerate(rows):
            try:
                generation = self._prepare(row, nth_seed(self._plan.seed, first + index))
            except KvportError as error:
                done[index] = records.failed(row, str(error))
            else:
                running[generation] = index
                yield generation

    def _prepare(self, row: Row, seed: int) -> Generation:
        prompt = _prompt(row)
        own = {name: value for name, value in row.fields.items() if name in Settings.model_fields}
        if own.get("max_new_tokens") is None:
            own["max_new_tokens"] = row.fields.get("max_tokens")
        settings = Settings.resolve(dict(self._plan.settings) | {"seed": seed}, **own)
        ids = prompt_ids(prompt, self._tokenizer, self._info, settings.overflow)
        return prepare(ids, settings, self._tokenizer, self._info, reuse=True)


def _prompt(row: Row) -> Any:
    if row.error:
        raise KvportError(row.error)
    if isinstance(row.fields.get("prompt"), str | list):
        return row.fields["prompt"]
    messages = row.fields.get("messages")
    if "prompt" not in row.fields and isinstance(messages, list) and all(isinstance(one, dict) for one in messages):
        return Messages(messages)
    raise KvportError('The line needs a "prompt", as text or a list of token ids, or a list of "messages".')
