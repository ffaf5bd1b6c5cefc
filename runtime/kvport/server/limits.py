"""What one request, and all of them together, may ask of the server."""

from dataclasses import dataclass

BODY_BYTES = 1 << 20
BODY_SECONDS = 30
MAX_SAMPLES = 16
"""A request's `n`."""
MAX_SEQUENCES = 256
"""`n` times its prompts."""
MAX_TOOLS = 128
MAX_TOP_LOGPROBS = 20
STALL_SECONDS = 30
"""How long a client may leave its answer unread."""
SHUTDOWN_STALL_SECONDS = 2
SHUTDOWN_SECONDS = 600


@dataclass(frozen=True)
class Limits:
    """The limits that an operator sets."""

    max_tokens: int = 4096
    batch_size: int = 16
    queue: int = 256
    prefix_bytes: int = 256 << 20
