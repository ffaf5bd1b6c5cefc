"""When two sets of logits count as the same."""

import numpy as np

TOLERANCE = 1e-4
ROUNDED_TOLERANCE = 1e-2
"""For a source that rounds its own activations or holds packed weights, where a last bit can flip a code."""
_RULED_OUT = np.float32(-1e4)  # How models mask a token.


def errors_by_position(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For logits [positions, vocabulary], as a share of the largest expected. Tokens that both rule out agree."""
    errors, largest = np.empty(len(found)), 1e-30
    for position, rows in enumerate(zip(found, expected, strict=True)):
        row, wanted = (np.maximum(one, _RULED_OUT) for one in rows)
        errors[position] = np.abs(row - wanted).max()
        largest = max(largest, float(np.abs(wanted).max(where=wanted > _RULED_OUT, initial=0)))
    return np.nan_to_num(errors / largest, nan=np.inf, posinf=np.inf)
