"""Limits what one request, and all of them together, may ask of the server."""

from dataclasses import dataclass

HEADER_BYTES = 64 << 10
HEADER_SECONDS = 30
BODY_BYTES = 1 << 20
BODY_SECONDS = 30
MAX_SAMPLES = 16
"""A request's `n`."""
MAX_SEQUENCES = 256
"""`n` times its prompts."""
MAX_TOOLS = 128
MAX_TOP_LOGPROBS = 20
MAX_PROMPT_SCORES = 1 << 19
"""Log-probabilities in the answer that scores prompts: their tokens, times `n`, times one more than `logprobs`."""
MAX_ANSWER_SCORES = 1 << 21
"""The same for the tokens that may be generated. Any chat request fits under the default `max_tokens`."""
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
