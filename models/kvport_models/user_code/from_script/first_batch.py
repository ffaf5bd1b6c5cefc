"""Finds the text in a script's first batch, on which the model's loss can be measured."""

import math
from itertools import product
from typing import Any

import torch
from torch import Tensor

from kvport_models.settings.names import words
from kvport_models.user_code.calling import FirstCall
from kvport_models.weights.stored_loss import Batch


def batch_of(call: FirstCall, is_training: bool, variables: dict[str, list[Any]]) -> Batch | None:
    """Return the script's first batch. None if it has no next-token loss, or its ids are no text, as in a warm-up."""
    ids = call.ids
    if ids is None or any("loss" in name and isinstance(value, Tensor) for name, value in call.arguments.items()):
        return None
    targets = next((one for one in (call.targets, *(use.targets for use in call.uses)) if one is not None), None)
    if targets is None and is_training and call.uses and not any(use.is_loss for use in call.uses):
        targets = ids  # The script writes out its loss by itself.
    pair = align_targets(ids, targets) if targets is not None else None
    if pair is None or not _is_text(pair[0]):
        return None
    counts = [value for name, values in variables.items() if "accum" in words(name) for value in values]
    accumulation = max((count for count in counts if type(count) is int and count > 0), default=1)
    return Batch(pair[0], _without_padding(pair[1]), "the script's first batch", is_training, accumulation, pair[1])


def align_targets(ids: Tensor, targets: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the ids as [batch, length] and the target of each, if `targets` are the next tokens, shifted or not."""
    if targets.is_floating_point() or not ids.ndim:
        return None
    ids = torch.atleast_2d(ids).long()
    for are_ids_transposed, is_other_order in product((False, True), repeat=2):
        rows, transposed = ids.T if are_ids_transposed else ids, are_ids_transposed != is_other_order
        batch, length = rows.shape
        if length < 3 or targets.numel() not in (batch * length, batch * (length - 1)):
            continue
        shaped = targets.reshape(-1, batch).T.long() if transposed else targets.reshape(batch, -1).long()
        for following in (shaped, shaped[:, 1:]):
            known, counted = following[:, : length - 1], _without_padding(following)[:, : length - 1] >= 0
            if known.shape[1] == length - 1 and counted.any() and (known == rows[:, 1:])[counted].float().mean() > 0.9:
                return rows[:, : following.shape[1]], following
    return None


def _without_padding(targets: Tensor) -> Tensor:
    """Mask out a run of one id at either end of a sequence: it is padding, which the trainer may not count."""
    runs = [(side == side[:, :1]).cummin(1).values for side in (targets, targets.flip(1))]
    start, end = (run & (run.sum(1, keepdim=True) > 2) for run in runs)
    return targets.masked_fill(start | end.flip(1), -1)


def _is_text(ids: Tensor) -> bool:
    """Return whether tokens, or pairs of tokens, recur more often than they would in random ids."""
    symbols = int(ids.max() - ids.min()) + 1
    for items, kinds in ((ids.flatten(), symbols), ((ids[:, :-1] * symbols + ids[:, 1:]).flatten(), symbols**2)):
        counts = items.unique(return_counts=True)[1]
        expected = len(items) * (len(items) - 1) / 2 / kinds
        if int((counts * (counts - 1)).sum()) / 2 > 1.2 * expected + 5 * math.sqrt(expected) + 2:
            return True
    return False
