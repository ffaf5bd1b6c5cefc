"""Compares an existing file with its source, for `kvport check`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvport.format.manifest import Quality
from kvport.harness import Harness
from kvport_common.hub import refuse_url
from kvport_exporter.api.isolating import isolated_if_needed
from kvport_exporter.capture.reference.agreement import TOLERANCE, errors_by_position
from kvport_exporter.capture.reference.original import Original
from kvport_exporter.errors import ExportError
from kvport_exporter.options import split_options
from kvport_exporter.verify.inputs import MAX_LENGTH, Chosen
from kvport_exporter.verify.parity import closest_to_limit
from kvport_exporter.verify.quality import greedy_agreement, measure_quality
from kvport_exporter.verify.samples import own_text, text_windows
from kvport_exporter.verify.trials import Trials
from kvport_models import LoadOptions, load

TEXT_TOKENS, TEXT_WINDOW = 2048, 512
_GREEDY_STEPS = 64
_LARGEST_ERROR = 99.0  # Stands for infinity, which JSON lacks.


@dataclass(frozen=True)
class Verdict:
    """How closely a file agrees with its source."""

    logit_error: float
    tolerance: float | None
    """None for a quantized file, which is judged by KL alone."""
    quality: Quality
    max_kl: float
    greedy_agreed: int
    greedy_steps: int
    stand_in: str | None
    """Says that kvport's own code for a family was compared, in place of the user's."""

    @property
    def failures(self) -> list[str]:
        """The limits that the file exceeds, in words."""
        logits_differ = self.tolerance is not None and not self.logit_error <= self.tolerance
        diverges = not self.quality.kl <= self.max_kl  # NaN fails too.
        return [
            *([f"the logit error of {self.logit_error:.1e} is past {self.tolerance:.0e}"] if logits_differ else []),
            *([f"the KL of {self.quality.kl:.3g} is past {self.max_kl:g}"] if diverges else []),
        ]


def compare(
    open_file: Callable[[], Harness], source: str, loading: dict[str, Any], text: Path | None, max_kl: float | None
) -> Verdict:
    """Compare a file with its source.

    `open_file` is called inside the job, since a session's threads do not survive a fork.
    """
    refuse_url(source)
    options, _ = split_options({**loading, "tokenizer": "none"})  # The file has its own.
    return isolated_if_needed(source, options, lambda _: _verdict(open_file(), source, options, text, max_kl))


def _verdict(harness: Harness, source: str, options: LoadOptions, text: Path | None, max_kl: float | None) -> Verdict:
    manifest = harness.manifest
    samples = text_windows(manifest, text, TEXT_TOKENS, TEXT_WINDOW) if text else []
    loaded = load(source, options)
    original = Original(loaded.module, manifest.context_length, manifest.vocab_size, loaded.unsimplified)
    if original.vocab_size != manifest.vocab_size:
        raise ExportError(
            f"{source} scores {original.vocab_size:,} tokens, and the file {manifest.vocab_size:,}. "
            "They are different models."
        )
    samples = samples or own_text(harness, original, 4, 128, seed=2)
    chosen = Chosen(special=(*manifest.start_ids, *manifest.eos_ids))
    trials = Trials(original).run(harness, chosen, min(manifest.context_length, MAX_LENGTH))
    is_exact = manifest.precision == "fp32" and all(state.dtype != "int8" for state in manifest.states)
    was_widened = manifest.parity is not None and manifest.parity.tolerance > TOLERANCE
    if is_exact:
        closest = (closest_to_limit(trial, original, was_widened) for trial in trials)
        error, tolerance, _ = max(closest, key=lambda found: found.error / found.limit)
    else:
        error = max(float(errors_by_position(trial.found, trial.expected).max()) for trial in trials)
    agreed, steps = greedy_agreement(harness, original, samples[0][: min(8, len(samples[0]) // 2)], _GREEDY_STEPS)
    quality = measure_quality(harness, original, samples)
    return Verdict(
        min(error, _LARGEST_ERROR),
        tolerance if is_exact else None,
        quality,
        manifest.max_kl if max_kl is None else max_kl,
        agreed,
        steps,
        loaded.stand_in,
    )
