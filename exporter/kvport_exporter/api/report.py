"""Defines the report of an export."""

from kvport.format.manifest import Facts


class Report(Facts):
    """What an export found and wrote. `kvport export --json` prints these fields."""

    path: str
    tokenizer: str
    """Where the tokenizer came from."""
    size_bytes: int
    seconds: float
