"""What tracing gives: a graph, and at which lengths it is known to be what the model's code does."""

from dataclasses import dataclass, field

import numpy as np

from kvport_exporter.capture.symbolic.guards import Lengths
from kvport_exporter.ir.node import Node


@dataclass(frozen=True)
class OtherPath:
    """Lengths at which the code takes other steps than the graph. They often give the same logits."""

    lengths: Lengths
    location: str
    """The line that chooses it."""
    differs: bool = False
    """No samples could show that it agrees: it has rare steps of its own, or could not be traced."""
    rounds: bool = False
    """It rounds its activations, so it cannot agree with anything as closely as float32 does."""
    more_iterations: bool = False
    """It is the graph's own path with more turns of a loop."""
    verified_to: int = 0
    """How long a text verification needs, beyond the path's shortest, to stand for all its lengths."""


@dataclass(frozen=True)
class Trace:
    logits: Node
    context: int
    lengths: Lengths
    others: list[OtherPath] = field(default_factory=list)
    looped: bool = False
    """Whether the code has a Python loop or recursion over the length."""
    escapes: list[str] = field(default_factory=list)
    """The lines that took the length as a plain number. Loops are among them."""
    forks: list[str] = field(default_factory=list)
    """The lines of the branches on the ids that have both sides in the graph."""
    proven: list[str] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)

    def length_near(self, wanted: int) -> int:
        """Of the graph's own lengths, the longest up to `wanted`, or else the shortest."""
        own = np.flatnonzero(self.lengths[: self.context + 1])
        return int(own[max(int(np.searchsorted(own, wanted, "right")) - 1, 0)])
