"""The input file: records, in blocks that any process can read by itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pydantic_core import from_json

from kvport.errors import KvportError

BLOCK_RECORDS = 64
MAX_LINE_BYTES = 4 << 20

_BOM = b"\xef\xbb\xbf"


class Block(NamedTuple):
    """Where `BLOCK_RECORDS` records begin: in bytes, in lines from 1, and in records from 0."""

    offset: int
    line: int
    record: int


@dataclass(frozen=True)
class Record:
    """A line that is not blank. With an `error`, it is not a JSON object."""

    line: int
    fields: dict[str, Any]
    error: str | None = None


def survey(path: Path) -> tuple[list[Block], int]:
    """The file's blocks, and how many records it has."""
    blocks, records = [], 0
    for start, _ in _lines(path, Block(0, 1, 0)):
        if start.record % BLOCK_RECORDS == 0:
            blocks.append(start)
        records += 1
    return blocks, records


def read_block(path: Path, block: Block) -> Iterator[Record]:
    return (_parse(start.line, data) for start, data in islice(_lines(path, block), BLOCK_RECORDS))


def _lines(path: Path, start: Block) -> Iterator[tuple[Block, bytes]]:
    offset, line, record = start
    try:
        with path.open("rb") as stream:  # Binary, so that an offset means the same in every process.
            stream.seek(offset)
            while data := stream.readline(MAX_LINE_BYTES + 1):
                if len(data) > MAX_LINE_BYTES:
                    _skip_rest(stream, data)
                if len(data) > MAX_LINE_BYTES or data.removeprefix(_BOM).strip():
                    yield Block(offset, line, record), data
                    record += 1
                offset, line = stream.tell(), line + 1
    except OSError as error:
        raise KvportError(f"Cannot read {path}: {error.strerror or error}.") from error


def _skip_rest(stream: BinaryIO, data: bytes) -> None:
    while data and not data.endswith(b"\n"):
        data = stream.readline(MAX_LINE_BYTES)


def _parse(line: int, data: bytes) -> Record:
    if len(data) > MAX_LINE_BYTES:
        return Record(line, {}, f"The line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
    try:
        fields = from_json(data.decode("utf-8-sig").strip())
    except UnicodeDecodeError:
        return Record(line, {}, "The line is not UTF-8. Save the file as UTF-8.")
    except ValueError as error:
        reason = str(error).replace("line 1 ", "")
        return Record(line, {}, f"The line is not JSON: {reason}. Write one JSON object a line, in UTF-8.")
    if not isinstance(fields, dict):
        return Record(line, {}, 'The line is not a JSON object. Write one such as {"prompt": "..."} on each line.')
    return Record(line, fields)
