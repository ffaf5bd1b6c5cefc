"""Defines what a family of checkpoints provides."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kvport_models.checkpoints.checkpoint import Checkpoint
from kvport_models.options import LoadOptions
from kvport_models.results import Built

BUILT_IN_OPTIONS = frozenset({"overrides", "config", "ignore_key", "ignore_setting"})
"""The options of a family whose forward pass is kvport's own code."""


@dataclass(frozen=True)
class Reimplementation:
    """Says that a family's forward pass is written here, in place of the code that trained the model."""

    original: str
    marks: str | None
    """What shows that this trainer wrote the checkpoint. None if nothing does, and other code has the same names."""

    def sentence(self, source: str) -> str:
        """Return the report's sentence on what was assumed, and how to check it."""
        return (
            f"The architecture is assumed: it is kvport's own code for {self.original}, chosen by "
            f"{self.marks or '--family'}, and the proof is against that code. To verify against yours: "
            f"kvport check MODEL.onnx {shlex.quote(source)} --script train.py"
        )


@dataclass(frozen=True)
class Family:
    """One way of building a model from a checkpoint. The first family that `recognises` the tensors builds it."""

    name: str
    recognises: Callable[[Checkpoint], bool]
    settings: Callable[[Checkpoint, LoadOptions], dict[str, Any]]
    """What `kvport inspect` shows."""
    build: Callable[[Checkpoint, LoadOptions], Built]
    options: frozenset[str] = BUILT_IN_OPTIONS
    """The fields of LoadOptions that it reads."""
    quantized: Callable[[Checkpoint, LoadOptions], dict[str, Tensor]] = lambda checkpoint, options: {}
    """What `kvport dump` writes."""
    reimplements: Callable[[Checkpoint], Reimplementation | None] = lambda checkpoint: None
    """For a family whose forward pass is kvport's own code: of what, and what shows that trainer."""
