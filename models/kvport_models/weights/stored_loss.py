"""Compares the loss that a checkpoint stores with the loss that the loaded model has on the trainer's own data.

This tests every choice at once, by evidence that kvport had no part in: the settings, the call and the output.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kvport_common.errors import KvportError, Remedy
from kvport_models.checkpoints.checkpoint import Checkpoint
from kvport_models.options import LoadOptions
from kvport_models.settings.names import words

_LOSS = re.compile(
    r"((best|last|final|min|avg|mean|current)_)?((?P<held_out>val|valid|validation|eval|dev|test)_|train(ing)?_)?"
    r"(loss|(?P<perplexity>ppl|perplexity))|(best_)?loss_(?P<also_held_out>val|valid|eval)|(?P<best>best_val)"
)
_MARGIN = 0.4
"""In nats, on top of three standard errors of the measurement. The stored loss is itself an estimate."""
_ENOUGH_TOKENS, _MOST_TOKENS, _LONGEST = 256, 8192, 1024
_WINDOWS = 32


@dataclass(frozen=True)
class Batch:
    """Token ids [batch, length] of real text, and the id that follows each. A negative target does not count."""

    ids: Tensor
    targets: Tensor
    origin: str
    trained_on: bool = False
    """The model has been trained on such text, so a stored training loss speaks for it too."""
    accumulation: int = 1
    """A trainer may have divided the training loss by this before it stored it."""
    padded_targets: Tensor | None = None
    """The targets with their padding. A trainer that counts it stores a lower loss."""
    training_text: "Batch | None" = None
    """Beside held-out text, some that was trained on."""


class _Stored(NamedTuple):
    name: str
    loss: float
    held_out: bool


def check(module: nn.Module, checkpoint: Checkpoint, batch: Batch | None, options: LoadOptions) -> list[str]:
    """Refuse a model that does much worse on `batch` than its checkpoint says. Returns the evidence, if any."""
    if batch is None:
        return []
    stored = [one for one in _stored_losses(checkpoint.contents) if not options.ignores(one.name)]
    stored = [one for one in stored if one.held_out or batch.trained_on]
    if not stored:
        return []
    expected = max(stored, key=lambda one: one.loss if one.held_out else one.loss * batch.accumulation)
    limit = (expected.loss if expected.held_out else expected.loss * batch.accumulation) + _MARGIN
    rows: list[Tensor] = []
    for row in token_losses(module, batch):
        rows.append(row)
        if sum(map(len, rows)) >= _ENOUGH_TOKENS and torch.cat(rows).mean() <= limit:
            break
    if sum(map(len, rows)) < 2:
        return []
    losses = torch.cat(rows)
    measured = float(losses.mean())
    figures = (
        f"loss is {measured:.2f} on {len(losses):,} tokens of {batch.origin}, and the checkpoint's {expected.name} "
        f"gives {expected.loss:.2f}"
    )
    if not measured <= limit + 3 * standard_error(rows):  # An infinite loss has a standard error of NaN.
        if batch.padded_targets is not None and not torch.equal(batch.padded_targets, batch.targets):
            padded = replace(batch, targets=batch.padded_targets, origin=f"{batch.origin} with its padding")
            return check(module, checkpoint, padded, options)
        if _is_overfitted(module, batch.training_text, expected):
            return [f"The model's {figures}. It has overfitted since: on its training data it does clearly better."]
        flags = " ".join(f"--ignore-setting {one.name}" for one in stored)
        raise KvportError(
            f"This is not the model that was trained: its {figures}. Give the settings, the code and the script's "
            f"flags of the training run. If the data is what differs, give {flags}.",
            None if options.script or options.script_args else Remedy(script="SCRIPT.py"),
        )
    return [f"The model's {figures}."]


def without_losses(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint without the losses that it stores."""
    names = {one.name for one in _stored_losses(checkpoint.contents)}
    return replace(checkpoint, contents={key: value for key, value in checkpoint.contents.items() if key not in names})


def _is_overfitted(module: nn.Module, training_text: Batch | None, expected: _Stored) -> bool:
    """Return whether the model beats the stored best loss on training text.

    A trainer may store its last weights with the best loss of the whole run.
    """
    if training_text is None or "best" not in words(expected.name):
        return False
    rows = list(token_losses(module, training_text))
    return bool(rows) and float(torch.cat(rows).mean()) < expected.loss - _MARGIN


def token_losses(module: nn.Module, batch: Batch) -> Iterator[Tensor]:
    """Yield the cross-entropy of each counted token, one sequence at a time. It stops if the model fails."""
    length = min(batch.ids.shape[1], _LONGEST)
    count = max(_MOST_TOKENS // length, 1)
    for ids, targets in zip(batch.ids[:count, :length], batch.targets[:count, :length], strict=True):
        try:
            with torch.no_grad():
                logits = module(ids[None])[0].float()
                if len(logits) < length:  # Only the last position is scored, so take a few prefixes.
                    ends = sorted({length * part // 16 for part in range(1, 17)} - {0})
                    logits = torch.cat([module(ids[None, :end])[0, -1:].float() for end in ends])
                    targets = targets[[end - 1 for end in ends]]
                losses = F.cross_entropy(logits[targets >= 0], targets[targets >= 0], reduction="none")
        except Exception:  # The model's own code may raise anything. Verification reports that better.
            return
        if len(losses):
            yield losses


def standard_error(rows: list[Tensor]) -> float:
    """Return the standard error of the mean loss.

    It is the larger of those over tokens and over sequences, since texts differ by more than their tokens' spread says.
    """
    samples = [torch.cat(rows), torch.stack([row.mean() for row in rows])]
    return max(float(sample.std()) / math.sqrt(len(sample)) for sample in samples if len(sample) > 1)


def dataset_folders(checkpoint: Checkpoint) -> list[Path]:
    """Return where nanoGPT's data/DATASET may be: under the current folder, or one above the checkpoint."""
    training = checkpoint.contents.get("config")
    dataset = training.get("dataset") if isinstance(training, dict) else None
    if not isinstance(dataset, str) or "\0" in dataset or len(dataset.encode(errors="replace")) > 200:
        return []
    return [root / "data" / dataset for root in (Path(), *checkpoint.path.absolute().parents[:3])]


def validation_batch(checkpoint: Checkpoint, context: int) -> Batch | None:
    """Return windows from all over the val.bin that a nanoGPT-style checkpoint names, if it is found."""
    path = next((file for folder in dataset_folders(checkpoint) if (file := folder / "val.bin").is_file()), None)
    batch = _windows(path, context) if path else None
    return replace(batch, training_text=_windows(path.with_name("train.bin"), context)) if batch and path else None


def _windows(path: Path, context: int) -> Batch | None:
    length = min(context, _LONGEST)
    if not path.is_file() or (count := path.stat().st_size // 2) <= length:
        return None
    data = np.memmap(path, np.uint16, "r", shape=(count,))
    starts = np.random.default_rng(0).integers(count - length, size=_WINDOWS)
    windows = torch.from_numpy(np.stack([data[start : start + length + 1] for start in starts]).astype(np.int64))
    if not windows[:, 0::2].any(1).logical_and(windows[:, 1::2].any(1)).all():  # A fork that stores 32-bit ids.
        return None
    return Batch(windows[:, :-1], windows[:, 1:], str(path))


def _stored_losses(contents: dict[Any, Any]) -> Iterator[_Stored]:
    for name, value in contents.items():
        match = _LOSS.fullmatch(words(str(name)))
        number = float(value) if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex() else value
        if match and isinstance(number, float) and 0 < number < 1e6:
            loss = math.log(number) if match["perplexity"] else number
            yield _Stored(str(name), loss, any(match.group("held_out", "also_held_out", "best")))
