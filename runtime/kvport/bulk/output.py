"""Writes the output file. It only ever grows by whole lines in input order, so it records its own progress."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from kvport.bulk.source import MAX_LINE_BYTES, InputRecord
from kvport_common.errors import KvportError

_MAX_ANSWER_BYTES = 64 * MAX_LINE_BYTES
_OURS = ("completion", "finish_reason", "error")


class Output:
    """Appends lines to the open output file, and counts them and their errors."""

    def __init__(self, path: Path, stream: BinaryIO) -> None:
        self._path = path
        self._stream = stream
        self.records = 0
        self.failures = 0
        self.first_error: str | None = None

    def resume(self, records: Iterator[InputRecord]) -> None:
        """Count the lines that are there, checking each against its record, and cut off one that is unfinished."""
        self._stream.seek(0)
        end = 0
        while (answer := self._stream.readline(_MAX_ANSWER_BYTES)).endswith(b"\n"):
            record = next(records, None)
            if record is None or not belongs(answer, record):
                raise self._foreign()
            self._count(answer)
            end += len(answer)
        if answer and not (answer.startswith((b"{", b"\0")) and next(records, None)):  # A power cut can leave zeros.
            raise self._foreign()
        self._stream.truncate(end)
        self._stream.seek(end)

    def write(self, answer: bytes) -> None:
        """Append one line."""
        self._stream.write(answer)
        self._stream.flush()
        self._count(answer)

    def _count(self, answer: bytes) -> None:
        self.records += 1
        if (error := error_in(answer)) is not None:
            self.failures += 1
            self.first_error = self.first_error or error

    def _foreign(self) -> KvportError:
        return KvportError(
            f"Cannot resume: line {self.records + 1:,} of {self._path} does not belong to this input. "
            "Give the same input as before, or another output file."
        )


@contextmanager
def open_output(path: Path, *, resume: bool, overwrite: bool) -> Iterator[Output]:
    """Open the output file and lock it for this job, under whatever name or link another may know it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b" if resume else "ab") as stream:
            if path.is_file():
                _lock(stream, path)
                if overwrite:
                    stream.truncate(0)
                elif not resume:
                    require_empty(path)
            yield Output(path, stream)
    except OSError as error:
        raise KvportError(
            f"Cannot write {path}: {error.strerror or error}. Once that is mended, --resume continues."
        ) from error


def require_empty(path: Path) -> None:
    """Refuse an output file that has contents."""
    if path.is_file() and path.stat().st_size:
        raise KvportError(f"{path} exists. Add --resume to continue it, or --overwrite to replace it.")


def _lock(stream: BinaryIO, path: Path) -> None:
    """Lock the file itself until the process ends. A file system without locks goes without."""
    try:
        if sys.platform == "win32":
            import msvcrt

            stream.seek(1 << 40)  # Windows keeps readers from a locked byte, so it is one that is never written.
            msvcrt.locking(stream.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if isinstance(error, BlockingIOError | PermissionError):
            raise KvportError(f"Another job is writing {path}. Wait for it, or give another output file.") from None


def completed(record: InputRecord, text: str, finish_reason: str, notice: str | None = None) -> bytes:
    """Make the output line of a record that was generated."""
    noted = {"notice": notice} if notice else {}
    return _encode(_kept(record, (*_OURS, *noted)) | {"completion": text, "finish_reason": finish_reason} | noted)


def failed(record: InputRecord, message: str) -> bytes:
    """Make the output line of a record that failed."""
    return _encode(_kept(record, (*_OURS, "line")) | {"error": message, "line": record.line})


def error_in(answer: bytes) -> str | None:
    """Return the error of an output line, if it has one."""
    error: str | None = json.loads(answer).get("error")
    return error


def belongs(answer: bytes, record: InputRecord) -> bool:
    """Return whether the output line is one that this record could have given."""
    try:
        fields = json.loads(answer)
        answer = _encode(fields)
        if "error" in fields:
            return answer == failed(record, fields["error"])
        notices = (None, fields.get("notice"))  # A field of that name may be the record's own.
        return any(answer == completed(record, fields["completion"], fields["finish_reason"], one) for one in notices)
    except (ValueError, TypeError, KeyError, RecursionError):
        return False


def _kept(record: InputRecord, taken: tuple[str, ...]) -> dict[str, Any]:
    """Return the record's fields. One whose name is `taken` gets `input_` in front."""
    kept = {}
    for name, value in record.fields.items():
        if name in taken:
            while name in record.fields:
                name = f"input_{name}"
        kept[name] = value
    return kept


def _encode(answer: dict[str, Any]) -> bytes:
    try:
        text = json.dumps(answer, ensure_ascii=False, allow_nan=False)
    except ValueError:  # JSON has no NaN and no infinity, so they become null.
        text = json.dumps(json.loads(json.dumps(answer), parse_constant=lambda _: None), ensure_ascii=False)
    for separator in "\x85\u2028\u2029":  # Many readers break lines at these.
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace") + b"\n"
