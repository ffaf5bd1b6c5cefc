"""The lines of the output file."""

import json
from typing import Any

from kvport.bulk.source import Row

_OURS = ("completion", "finish_reason", "error")


def completed(row: Row, text: str, finish_reason: str) -> bytes:
    return _encode(_kept(row, _OURS) | {"completion": text, "finish_reason": finish_reason})


def failed(row: Row, message: str) -> bytes:
    return _encode(_kept(row, (*_OURS, "line")) | {"error": message, "line": row.line})


def is_failure(record: bytes) -> bool:
    return "error" in json.loads(record)


def answers(record: bytes, row: Row) -> bool:
    """Whether the record is one that this row could have given."""
    try:
        fields = json.loads(record)
        if "error" in fields:
            return record == failed(row, fields["error"])
        return record == completed(row, fields["completion"], fields["finish_reason"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return False


def _kept(row: Row, taken: tuple[str, ...]) -> dict[str, Any]:
    """The row's fields. One whose name we need stays too, behind `input_`."""
    kept = {}
    for name, value in row.fields.items():
        if name in taken:
            while name in row.fields:
                name = f"input_{name}"
        kept[name] = value
    return kept


def _encode(record: dict[str, Any]) -> bytes:
    text = json.dumps(record, ensure_ascii=False)
    for separator in "\x85\u2028\u2029":  # Many readers break lines at these.
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace") + b"\n"
