"""The output file. It only ever grows by whole lines in input order, so it is its own record of progress."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from kvport.bulk import answers
from kvport.bulk.source import MAX_LINE_BYTES, Record
from kvport.errors import KvportError

_MAX_ANSWER_BYTES = 64 * MAX_LINE_BYTES


class Output:
    def __init__(self, path: Path, stream: BinaryIO) -> None:
        self._path = path
        self._stream = stream
        self.records = 0
        self.failures = 0

    def resume(self, records: Iterator[Record]) -> None:
        """Count the lines that are there, checking each against its record, and cut off one that is unfinished."""
        self._stream.seek(0)
        end = 0
        while (answer := self._stream.readline(_MAX_ANSWER_BYTES)).endswith(b"\n"):
            record = next(records, None)
            if record is None or not answers.belongs(answer, record):
                raise self._foreign()
            self._count(answer)
            end += len(answer)
        if answer and not (answer.startswith((b"{", b"\0")) and next(records, None)):  # A power cut can leave zeros.
            raise self._foreign()
        self._stream.truncate(end)
        self._stream.seek(end)

    def write(self, answer: bytes) -> None:
        self._stream.write(answer)
        self._stream.flush()
        self._count(answer)

    def _count(self, answer: bytes) -> None:
        self.records += 1
        self.failures += answers.is_failure(answer)

    def _foreign(self) -> KvportError:
        return KvportError(
            f"Cannot resume: line {self.records + 1:,} of {self._path} does not belong to this input. "
            "Give the same input as before, or another output file."
        )


@contextmanager
def open_output(path: Path, *, keep: bool) -> Iterator[Output]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") if keep else path.open("wb") as stream:
            yield Output(path, stream)
    except OSError as error:
        raise KvportError(
            f"Cannot write {path}: {error.strerror or error}. Once that is mended, --resume continues."
        ) from error
