"""Defines the result of tracing: a graph, and the lengths at which it is known to be what the model's code does."""

from dataclasses import dataclass, field

import numpy as np

from kvport_exporter.capture.symbolic.guards import Lengths
from kvport_exporter.ir.node import Node


@dataclass(frozen=True)
class OtherPath:
    """Lengths at which the code runs other operators than the graph has. They often give the same logits."""

    lengths: Lengths
    location: str
    """The line that chooses it."""
    differs: bool = False
    """No samples could show that it agrees: it has rare operators of its own, or could not be traced."""
    rounds: bool = False
    """It rounds its activations, so it cannot agree with anything as closely as float32 does."""
    more_iterations: bool = False
    """It is the graph's own path with more iterations of a loop."""
    verified_to: int = 0
    """How long a text verification needs, beyond the path's shortest, to stand for all its lengths."""


@dataclass(frozen=True)
class Trace:
    """A traced graph. It is exact at `lengths`, and `others` accounts for the rest of the context."""

    logits: Node
    context: int
    lengths: Lengths
    others: list[OtherPath] = field(default_factory=list)
    looped: bool = False
    """Whether the code has a Python loop or recursion over the length."""
    escapes: list[str] = field(default_factory=list)
    """The lines that took the length as a concrete number. Loops are among them."""
    forks: list[str] = field(default_factory=list)
    """The lines of the data-dependent branches that have both sides in the graph."""
    proven: list[str] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)

    def length_near(self, wanted: int) -> int:
        """Return the longest of the graph's own lengths up to `wanted`, or else the shortest."""
        own = np.flatnonzero(self.lengths[: self.context + 1])
        return int(own[max(int(np.searchsorted(own, wanted, "right")) - 1, 0)])
