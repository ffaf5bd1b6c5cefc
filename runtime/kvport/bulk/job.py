"""Runs a job: all records of an input file, in this process or on Ray."""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from kvport.bulk.cluster import run_on_ray
from kvport.bulk.fields import unapplied_fields
from kvport.bulk.runner import JobSpec, Runner
from kvport.bulk.source import BLOCK_RECORDS, InputBlock, InputRecord, all_lines, read_block, survey
from kvport.decode.sampling import fresh_seed
from kvport.format.model_file import open_model_file
from kvport.settings import Settings


class BatchJob:
    """One run of `kvport batch`. It checks all that it can when it is made, before the output file is touched."""

    def __init__(
        self,
        model: Path,
        source: Path,
        placement: dict[str, Any],
        given: dict[str, Any],
        *,
        batch_size: int,
        address: str | None,
        workers: int | None,
    ) -> None:
        settings = Settings.resolve(open_model_file(model).manifest.defaults, **given)
        seed = fresh_seed() if settings.seed is None else settings.seed
        if settings.seed is not None:  # Use of a draft model depends on timing, which no second run would repeat.
            placement = {name: value for name, value in placement.items() if name != "draft"}
        self._spec = JobSpec(model.absolute(), source.absolute(), placement, settings, seed, batch_size)
        self._address = address
        self._workers = workers
        self._blocks, self.total = survey(source)
        self.notices = [] if settings.seed is not None else [f"Seed: {seed}"]
        if unapplied := unapplied_fields(all_lines(source)):
            self.notices.append(
                f"Warning: these fields pass through and are not applied: {', '.join(unapplied)}. "
                'A line\'s own settings go in a "settings" object, under their names in Python.'
            )
        if address is None:
            self._runner = Runner(self._spec)
            self.notices += [f"Device: {self._runner.engines.device}", *self._runner.engines.notices]

    def records(self) -> Iterator[InputRecord]:
        """Yield the input's records."""
        return (record for block in self._blocks for record in read_block(self._spec.source, block))

    def answers(self, skip: int) -> Generator[bytes, None, None]:
        """Yield the output lines after the first `skip`. An unfinished block runs whole, so it comes out the same."""
        if skip < self.total:
            with closing(self._run(self._blocks[skip // BLOCK_RECORDS :])) as answers:
                yield from islice(answers, skip % BLOCK_RECORDS, None)

    def _run(self, blocks: list[InputBlock]) -> Generator[bytes, None, None]:
        if self._address is not None:
            yield from run_on_ray(self._spec, blocks, self._address, self._workers)
            return
        for block in blocks:
            yield from self._runner.run(block)
