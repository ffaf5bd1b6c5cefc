"""What a family of checkpoints provides."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from kvport_models.checkpoint import Checkpoint
from kvport_models.loaded import Vocabulary
from kvport_models.options import LoadOptions

OWN_SETTINGS = frozenset({"overrides", "config", "ignore_key"})
"""The options of a family whose forward pass is written here."""


@dataclass
class Built:
    """A model with its family's conventions, before the caller's options are applied."""

    module: nn.Module
    context_length: int | None
    find_tokenizer: Callable[[], Vocabulary | None] = lambda: None
    """Called only when the caller names no tokenizer."""
    needs_tokenizer: bool = False
    """The family's trainer always has a tokenizer, and sizes the model by it."""
    start_ids: Callable[[Vocabulary], list[int]] = lambda vocabulary: vocabulary.start_ids
    eos_ids: Callable[[Vocabulary], list[int]] = lambda vocabulary: vocabulary.eos_ids
    defaults: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Family:
    name: str
    recognises: Callable[[Checkpoint], bool]
    settings: Callable[[Checkpoint, LoadOptions], dict[str, Any]]
    """What `kvport inspect` shows."""
    build: Callable[[Checkpoint, LoadOptions], Built]
    options: frozenset[str] = OWN_SETTINGS
    """The fields of LoadOptions that it reads."""
    quantized: Callable[[Checkpoint, LoadOptions], dict[str, Tensor]] = lambda checkpoint, options: {}
    """What `kvport dump` writes."""
