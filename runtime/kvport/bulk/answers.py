"""The lines of the output file."""

import json
from typing import Any

from kvport.bulk.source import InputRecord

_OURS = ("completion", "finish_reason", "error")


def completed(record: InputRecord, text: str, finish_reason: str, notice: str | None = None) -> bytes:
    noted = {"notice": notice} if notice else {}
    return _encode(_kept(record, (*_OURS, *noted)) | {"completion": text, "finish_reason": finish_reason} | noted)


def failed(record: InputRecord, message: str) -> bytes:
    return _encode(_kept(record, (*_OURS, "line")) | {"error": message, "line": record.line})


def error_in(answer: bytes) -> str | None:
    error: str | None = json.loads(answer).get("error")
    return error


def belongs(answer: bytes, record: InputRecord) -> bool:
    """Whether the answer is one that this record could have given."""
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
    """The record's fields. One whose name we need stays too, behind `input_`."""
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
