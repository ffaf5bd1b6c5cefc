"""Tells which fields of an input line are for kvport, and which are the data's own."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

from kvport.bulk.source import InputRecord, parse
from kvport.settings import USES, Settings
from kvport.text.chat.messages import ChatPrompt
from kvport.text.prompts import Prompt
from kvport_common.errors import KvportError

_TOP_LEVEL = frozenset(name for name, use in USES.items() if use.beside_prompt)
_REQUEST_FIELDS = frozenset("max_completion_tokens n response_format logprobs top_logprobs tools tool_choice".split())
_LOOKALIKES = (_REQUEST_FIELDS | Settings.model_fields.keys()) - _TOP_LEVEL - {"choices"}  # That one is common data.
_SUSPECT = re.compile(f'"({"|".join([*_LOOKALIKES, "settings"])})"'.encode())


def own_prompt(record: InputRecord) -> Prompt | ChatPrompt:
    """Return the line's prompt, or raise why it has none."""
    if record.error:
        raise KvportError(record.error)
    prompt, messages = record.fields.get("prompt"), record.fields.get("messages")
    if isinstance(prompt, str | list):
        return prompt
    if prompt is None and messages is not None:
        return ChatPrompt.read(messages)
    raise KvportError('The line needs a "prompt", as text or a list of token ids, or a list of "messages".')


def own_settings(record: InputRecord) -> dict[str, Any]:
    """Return the settings that the line gives, beside its prompt or in `settings`."""
    top = {name: value for name, value in record.fields.items() if name in _TOP_LEVEL or name == "max_tokens"}
    return _renamed(top) | _renamed(record.fields["settings"] if _has_settings(record) else {})


def _renamed(given: dict[str, Any]) -> dict[str, Any]:
    own = dict(given)
    if (limit := own.pop("max_tokens", None)) is not None and own.get("max_new_tokens") is None:
        own["max_new_tokens"] = limit
    return own


def _has_settings(record: InputRecord) -> bool:
    """Return whether the line's `settings` field names a setting, even if misspelt. Any other is the data's own."""
    given = record.fields.get("settings")
    return isinstance(given, dict) and any(
        name in Settings.model_fields or difflib.get_close_matches(name[:50], Settings.model_fields, 1, 0.8)
        for name in given
    )


def unapplied_fields(lines: Iterable[bytes]) -> list[str]:
    """List the fields that look as if they would change the result, and only pass through."""
    found: set[str] = set()
    for data in lines:
        if not found.issuperset(name.decode() for name in _SUSPECT.findall(data)):
            record = parse(0, data)
            given = {name for name, value in record.fields.items() if value not in (None, {})}
            found |= given & (_LOOKALIKES if _has_settings(record) else _LOOKALIKES | {"settings"})
    return sorted(found)
