"""Finding out what kind of model this is, by running it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvport.format.manifest import Findings
from kvport_exporter.capture.agreement import TOLERANCE, errors_by_position
from kvport_exporter.capture.original import Original, OriginalFails
from kvport_exporter.errors import ExportError

_LENGTH = 24


@dataclass(frozen=True)
class Changes:
    """How far logits move, as a share of the largest one."""

    later_tokens_changed: float
    later_tokens_removed: float
    alone: float | None
    """Without the other sequence of a batch. None if the model cannot take two."""

    def findings(self, tolerance: float) -> Findings:
        return Findings(
            causal=self.later_tokens_changed <= TOLERANCE,  # Same shapes, so even rounded activations repeat exactly.
            length_independent=self.later_tokens_removed <= tolerance,
            row_independent=self.alone is not None and self.alone <= tolerance,
        )

    def worst(self, other: "Changes") -> "Changes":
        alone = None if self.alone is None or other.alone is None else max(self.alone, other.alone)
        return Changes(
            max(self.later_tokens_changed, other.later_tokens_changed),
            max(self.later_tokens_removed, other.later_tokens_removed),
            alone,
        )


def probe(original: Original, tokens: Sequence[int] = ()) -> Changes:
    """`tokens` take every other place of the random texts, before and after each cut."""
    length = min(original.context, _LENGTH)
    ids = original.random_ids(2, length)
    if tokens:
        ids[0, 1::2], ids[1, 2::2] = (np.resize(tokens, count) for count in (length // 2, (length - 1) // 2))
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
