"""What one request, and all of them together, may ask of the server."""

from dataclasses import dataclass

BODY_BYTES = 1 << 20
BODY_SECONDS = 30
MAX_CHOICES = 16
MAX_TOP_LOGPROBS = 20
SHUTDOWN_SECONDS = 600  # So that a client that has stopped reading cannot keep the process for ever.


@dataclass(frozen=True)
class Limits:
    """The limits that an operator sets."""

    max_tokens: int = 4096
    batch_size: int = 16
    queue: int = 256
    prefix_bytes: int = 256 << 20
