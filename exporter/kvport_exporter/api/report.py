"""What an export found and made."""

from kvport.format.manifest import Facts


class Report(Facts):
    path: str
    tokenizer: str
    """Where it came from."""
    size_bytes: int
    seconds: float
