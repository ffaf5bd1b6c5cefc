"""Reads the records of the input file, in blocks that any process can read by itself."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pydantic_core import from_json

from kvport_common.errors import KvportError

BLOCK_RECORDS = 64
MAX_LINE_BYTES = 4 << 20

_BOM = b"\xef\xbb\xbf"
_EXAMPLE = 'one object such as {"prompt": "..."}'
_OTHER_FORMATS = {
    "a file whose lines end in CR without LF": rb"\{.*\}[ \t]*\r\s*\{",
    "a JSON array": rb"\[\s*(\{|$)",
    "a CSV table": rb'([^{\[]*[,;\t]\s*)?"?prompt"?\s*([,;\t]|$)|"?\w+"?([,;\t]"?\w*"?)+$',
}


class InputBlock(NamedTuple):
    """Where up to `BLOCK_RECORDS` records begin: in bytes, in lines from 1, and in records from 0."""

    offset: int
    line: int
    record: int
    size: int = 0
    checksum: int = 0
    """The CRC-32 of its `size` records when the job began."""

    def extended(self, data: bytes) -> "InputBlock":
        """Return the block with one more record."""
        return self._replace(size=self.size + 1, checksum=zlib.crc32(data.strip(), self.checksum))


_START = InputBlock(0, 1, 0)


@dataclass(frozen=True)
class InputRecord:
    """A line that is not blank. With an `error`, it is not a JSON object."""

    line: int
    fields: dict[str, Any]
    error: str | None = None


def survey(path: Path) -> tuple[list[InputBlock], int]:
    """Read the whole file, and return its blocks and the number of its records."""
    blocks: list[InputBlock] = []
    for start, data in _lines(path, _START):
        if not blocks:
            _refuse_other_formats(path, data)
        if start.record % BLOCK_RECORDS == 0:
            blocks.append(start)
        blocks[-1] = blocks[-1].extended(data)
    return blocks, sum(block.size for block in blocks)


def all_lines(path: Path) -> Iterator[bytes]:
    """Yield each line that is not blank."""
    return (data for _, data in _lines(path, _START))


def read_block(path: Path, block: InputBlock) -> list[InputRecord]:
    """Read and parse a block's records, and raise if they have changed since `survey`."""
    lines, now = list(islice(_lines(path, block), block.size)), block._replace(size=0, checksum=0)
    for _, data in lines:
        now = now.extended(data)
    if now != block:
        how = "has shrunk" if now.size < block.size else "was changed"
        raise KvportError(
            f"{path} {how} since the job began, at line {block.line:,} or later. The output so far is whole: "
            "put the input back, and --resume continues."
        )
    return [parse(start.line, data) for start, data in lines]


def split_block(path: Path, block: InputBlock) -> list[InputBlock]:
    """Make a block of each of the block's records."""
    return [start.extended(data) for start, data in islice(_lines(path, block), block.size)]


def _refuse_other_formats(path: Path, first_line: bytes) -> None:
    for kind, pattern in _OTHER_FORMATS.items():
        if re.match(pattern, first_line[:4096].removeprefix(_BOM).strip(), re.IGNORECASE):
            raise KvportError(f"{path} is {kind}. Give JSONL in UTF-8: {_EXAMPLE} on each line.")


def _lines(path: Path, start: InputBlock) -> Iterator[tuple[InputBlock, bytes]]:
    """Yield each line from `start` on that is not blank, with an empty block that begins at it."""
    offset, line, record = start.offset, start.line, start.record
    try:
        with path.open("rb") as stream:  # Binary, so that an offset means the same in every process.
            stream.seek(offset)
            while data := stream.readline(MAX_LINE_BYTES + 1):
                if len(data) > MAX_LINE_BYTES:
                    _skip_rest(stream, data)
                if len(data) > MAX_LINE_BYTES or data.removeprefix(_BOM).strip():
                    yield InputBlock(offset, line, record), data
                    record += 1
                offset, line = stream.tell(), line + 1
    except OSError as error:
        raise KvportError(f"Cannot read {path}: {error.strerror or error}.") from error


def _skip_rest(stream: BinaryIO, data: bytes) -> None:
    while data and not data.endswith(b"\n"):
        data = stream.readline(MAX_LINE_BYTES)


def parse(line: int, data: bytes) -> InputRecord:
    """Parse one line. What is wrong with it goes into the record's `error`."""
    if len(data) > MAX_LINE_BYTES:
        return InputRecord(line, {}, f"The line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
    try:
        fields = from_json(data.decode("utf-8-sig").strip())
    except UnicodeDecodeError:
        kind = "UTF-16, and not" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "not"
        return InputRecord(line, {}, f"The line is {kind} UTF-8. Save the file as UTF-8.")
    except ValueError as error:
        reason = str(error).replace("line 1 ", "")
        return InputRecord(line, {}, f"The line is not JSON: {reason}. Write one JSON object a line, in UTF-8.")
    if not isinstance(fields, dict):
        return InputRecord(line, {}, 'The line is not a JSON object. Write one such as {"prompt": "..."} on each line.')
    return InputRecord(line, fields)
