"""Judges a file's trials: a float32 file by each log-probability, and any other by its predictions."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from kvport.format.manifest import Parity
from kvport_exporter.capture.reference.agreement import TOLERANCE, errors_by_position, kl_by_position
from kvport_exporter.capture.reference.original import Original
from kvport_exporter.errors import ParityError, PathDiffers
from kvport_exporter.options import MAX_KL
from kvport_exporter.verify.quality import log_probabilities
from kvport_exporter.verify.trials import Trial

_FIRST_POSITIONS = 128  # The start of a text, whose KL the rest is held to.
_STRETCH = 256  # KL is averaged over so many positions at a time.
_DRIFT = 2  # How much worse than its start any later stretch of a text, or any use of the cache, may be.


class Difference(NamedTuple):
    """An error of a log-probability, as a share of the logits' spread, and the limit that it is held to."""

    error: float
    limit: float
    first_position: int
    """Where the trial first passes its limit, if it does."""


def closest_to_limit(trial: Trial, original: Original, rounds: bool) -> Difference:
    """Find the error that is the largest share of its limit. `rounds` says that the model rounds its activations."""
    errors = errors_by_position(trial.found, trial.expected)
    limits = original.tolerances_for(errors, rounds, trial.ids, trial.first_position)
    closest = (errors / limits).argmax()
    return Difference(
        float(errors[closest]), float(limits[closest]), trial.first_position + int((errors > limits).argmax())
    )


def require_same_logits(trials: Iterable[Trial], original: Original, rounds: bool) -> Parity:
    """Raise ParityError unless every log-probability is the original's, but for rounding errors.

    Where the limit has to be wider, as the model rounds its activations or is ill-conditioned, the predictions must
    still be the same.
    """
    worst, widest, longest = 0.0, TOLERANCE, 0
    for trial in trials:
        if trial.found.shape != trial.expected.shape:
            raise ParityError(
                f"{trial.how} gives logits of shape {trial.found.shape}, and the original {trial.expected.shape}"
            )
        path = trial.path
        error, limit, position = closest_to_limit(trial, original, rounds or bool(path and path.rounds))
        problem = None
        if error > limit:
            problem = (
                f"from position {position} on, by up to {error:.1e} of the logits' spread (the limit is {limit:.0e})"
            )
        elif limit > TOLERANCE and (kl := float(_kl(trial).mean())) > MAX_KL["fp32"]:
            problem = f"by a KL of {kl:.3g} (the limit is {MAX_KL['fp32']:g})"
        if problem and path:
            raise PathDiffers(f"{trial.how} differs from the original {problem}; {path.location} acts on that length")
        if problem:
            raise ParityError(f"{trial.how} differs from the original {problem}")
        worst, widest, longest = max(worst, error), max(widest, limit), max(longest, len(trial.ids))
    return Parity(error=worst, tolerance=widest, verified_length=longest)


def require_same_predictions(trials: Iterable[Trial], max_kl: float) -> None:
    """Raise ParityError if a file with less precision loses it in some use of the cache, or further on in a text.

    Random tokens are harder to predict than text, so a stretch of positions may pass `max_kl` as far as the file does
    on the start of a plain prompt. Texts of rare tokens only have to give finite logits.
    """
    pieces: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
    starts: list[Tensor] = []
    for trial in trials:
        kl = _kl(trial)
        if not kl.isfinite().all():
            raise ParityError(f"{trial.how} gives NaN or infinite logits")
        if trial.kind != "rare":
            pieces[trial.how, trial.kind].append(kl)
        if trial.kind in ("prompt", "long"):
            starts.append(kl[: max(_FIRST_POSITIONS - trial.first_position, 0)])
    worst_first = torch.cat(starts).sort(descending=True).values
    for (how, _), parts in pieces.items():
        for index, stretch in enumerate(torch.cat(parts).split(_STRETCH)):
            limit = max(max_kl, _DRIFT * float(worst_first[: len(stretch)].mean()))
            if (mean := float(stretch.mean())) > limit:
                raise ParityError(
                    f"{how} has a KL of {mean:.3g} from position {index * _STRETCH:,} on (the limit is {limit:.3g})"
                )


def _kl(trial: Trial) -> Tensor:
    """Compute the KL divergence at each of the trial's positions."""
    pairs = zip(log_probabilities(trial.found), log_probabilities(trial.expected), strict=True)
    return torch.cat([kl_by_position(found, expected) for found, expected in pairs])
