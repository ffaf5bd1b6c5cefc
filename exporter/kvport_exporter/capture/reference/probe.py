"""Runs the model on a few short texts, which can rule out a KV cache or batching at little cost.

It never allows them: only an analysis of the graph can.
"""

from dataclasses import dataclass

import numpy as np

from kvport.format.manifest import Findings
from kvport_exporter.capture.reference.agreement import TOLERANCE, errors_by_position
from kvport_exporter.capture.reference.original import Original, OriginalFails
from kvport_exporter.errors import ExportError

_LENGTH = 24


@dataclass(frozen=True)
class Changes:
    """How far a text's logits move when its surroundings change, in the unit of `errors_by_position`."""

    later_tokens_changed: float
    later_tokens_removed: float
    alone: float | None
    """Without the other sequence of a batch. None if the model cannot take two."""

    def findings(self, tolerance: float) -> Findings:
        """Return what the changes say of causality, and of independence from the length and the batch."""
        return Findings(
            causal=self.later_tokens_changed <= TOLERANCE,  # Same shapes, so even rounded activations repeat exactly.
            length_independent=self.later_tokens_removed <= tolerance,
            row_independent=self.alone is not None and self.alone <= tolerance,
        )


def probe(original: Original) -> Changes:
    """Measure how a short text's logits change with what follows it, and with a second text in the batch."""
    length = min(original.context, _LENGTH)
    ids = original.random_ids(2, length)
    first = original.logits(ids[:1])

    def change(logits: np.ndarray, count: int) -> float:
        return float(errors_by_position(logits[0, :count], first[0, :count]).max())

    if (repeated := change(original.logits(ids[:1]), length)) > TOLERANCE / 10:
        raise ExportError(
            f"The model is random in eval mode: the same input twice moves its logits by {repeated:.1e} of their size. "
            "Look for dropout or noise that ignores `self.training`, or state that a pass leaves behind."
        )
    cuts = {max(length // 2, 1), max(length - 1, 1), min(3, length)}
    changed = max(change(original.logits(np.hstack([ids[:1, :cut], ids[1:, cut:]])), cut) for cut in cuts)
    removed = max(change(original.logits(ids[:1, :cut]), cut) for cut in cuts)
    try:
        return Changes(changed, removed, change(original.logits(ids), length))
    except OriginalFails:
        return Changes(changed, removed, None)
