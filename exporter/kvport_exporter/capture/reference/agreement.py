"""Measures how far one set of logits is from another."""

import numpy as np
import torch

TOLERANCE = 1e-4
_WIDEST_SPREAD = 10.0  # In nats. However many tokens a model bans, no likely token may be off by more than 1e-3.
_RULED_OUT = -1e30  # Stands for −∞, and for the lowest float32.
_VALUES_AT_ONCE = 1 << 19


def errors_by_position(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the largest error of a log-probability at each position, for logits [positions, vocabulary].

    Its unit is the spread of that position's logits: how far the median one lies below the best. A token that lies
    further below is measured against its own distance, so a banned token widens the limit for no other. A shift of all
    logits changes no probability, and is measured against the best logit's size.
    """
    rows = max(_VALUES_AT_ONCE // found.shape[1], 1)
    parts = [
        _errors(found[start : start + rows], expected[start : start + rows]) for start in range(0, len(found), rows)
    ]
    return torch.cat(parts).nan_to_num(torch.inf, torch.inf).numpy()


def _errors(found: np.ndarray, expected: np.ndarray) -> torch.Tensor:
    wanted = torch.tensor(expected).clamp_(min=_RULED_OUT)
    difference = torch.tensor(found).clamp_(min=_RULED_OUT).sub_(wanted)
    shift = (wanted.softmax(-1) * difference).sum(-1, keepdim=True)  # Of the log-sum-exp, to first order.
    best = wanted.amax(-1, keepdim=True)
    below = best - wanted
    spread = below[:, :: max(below.shape[1] // 256, 1)].quantile(0.5, -1, keepdim=True).clamp(1e-3, _WIDEST_SPREAD)
    errors = difference.sub_(shift).abs_().div_(below.maximum(spread)).amax(-1)
    return errors.maximum((shift.abs() / best.abs().maximum(spread))[:, 0])


def kl_by_position(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return the KL divergence of the found distribution from the expected one. Both are log-probabilities."""
    return torch.where(expected > -torch.inf, expected.exp() * (expected - found), 0).sum(-1)
