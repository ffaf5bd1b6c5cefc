"""What a family of checkpoints provides."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from kvport_models.checkpoint import Checkpoint
from kvport_models.loaded import Vocabulary
from kvport_models.options import LoadOptions

OWN_SETTINGS = frozenset({"overrides", "config", "ignore_key", "ignore_setting"})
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
    stand_in: str | None = None
    evidence: list[str] = field(default_factory=list)
    unsimplified: nn.Module | None = None
    context_origin: str = "what the model's settings state"


@dataclass(frozen=True)
class StandIn:
    """A forward pass written here, in place of the code that trained the model."""

    original: str
    marks: str | None
    """What shows that this trainer wrote the checkpoint. None if nothing does, and other code has the same names."""

    def sentence(self, source: str) -> str:
        return (
            f"The architecture is assumed: it is kvport's own code for {self.original}, chosen by "
            f"{self.marks or '--family'}, and the proof is against that code. To verify against yours: "
            f"kvport check MODEL.onnx {shlex.quote(source)} --script train.py"
        )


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
    stands_in: Callable[[Checkpoint], StandIn | None] = lambda checkpoint: None
