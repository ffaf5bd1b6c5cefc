"""What an export found and made."""

from typing import Literal

from kvport.manifest import Findings, Parity, Precision, Quality, Record


class Report(Record):
    path: str
    source: str
    family: str
    tokenizer: str
    parameters: int
    precision: Precision
    context_length: int
    vocab_size: int
    cache: Literal["kv", "none"]
    cache_reason: str | None
    fixed_window: bool
    batched: bool
    findings: Findings
    fused: dict[str, int]
    parity: Parity
    """Of the float32 graph, before any quantization."""
    quality: Quality
    notes: list[str]
    size_bytes: int
    seconds: float
