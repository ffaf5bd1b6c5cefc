"""Writes the float32 file of an export, by the fastest plan that passes verification against the original."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from kvport.format.manifest import Manifest
from kvport.format.versions import oldest_runtime
from kvport.harness import Harness
from kvport.kernels import instruction_set
from kvport_common.errors import ModelFileError, Remedy
from kvport_common.mapped import LARGE_MODEL
from kvport_exporter.driver.candidate import PASSES, Candidate, run_passes
from kvport_exporter.driver.plans import Plan, Planner
from kvport_exporter.errors import (
    ExportError,
    InternalError,
    ParityError,
    PathDiffers,
    Unsupported,
    reporting_internal_errors,
)
from kvport_exporter.ir.analysis.thresholds import rounds_activations
from kvport_exporter.onnx.builder import Target
from kvport_exporter.onnx.folder import require_plain_cache
from kvport_exporter.onnx.model import Lowered, lower
from kvport_exporter.onnx.writer import Draft, write
from kvport_exporter.options import ExportOptions
from kvport_exporter.progress import Progress
from kvport_exporter.verify.parity import require_same_logits
from kvport_exporter.verify.trials import Trial, Trials, long_length
from kvport_models import LoadedModel
from kvport_models.packed import PackedLinear

_LOG = logging.getLogger(__name__)
_WRONG_FILE = (ParityError, ModelFileError, InternalError)
"""The failures that a fusion may have caused."""


@dataclass
class Written:
    """A sealed file, and the graph that it holds. Close its sessions before it is written again: they map it."""

    candidate: Candidate
    manifest: Manifest
    draft: Draft
    threads: int | None = None

    @classmethod
    def write(
        cls, candidate: Candidate, lowered: Lowered, manifest: Manifest, path: Path, threads: int | None
    ) -> "Written":
        """Write the lowered graph to `path`, and seal it with the manifest."""
        written = cls(candidate, manifest, write(lowered, path, len(manifest.model_dump_json().encode())), threads)
        written.record()
        return written

    def record(self, **facts: object) -> None:
        """Set these fields of the manifest, and seal the file again."""
        self.manifest = self.manifest.model_copy(update=facts)
        self.draft.seal(self.manifest)

    def open(self) -> Harness:
        """Load the file. A large float32 file is not prepacked, which would copy its weights into memory."""
        mapped = self.manifest.precision == "fp32" and self.manifest.parameters >= LARGE_MODEL
        return Harness(self.draft.path, device="cpu", threads=self.threads, prepack=not mapped)

    def trials(self, trials: Trials, harness: Harness, progress: Progress, on_stock: bool = True) -> Iterator[Trial]:
        """Run all trials on the open file, and if `on_stock`, a short one as a stock ONNX Runtime computes it."""
        longest = long_length(self.candidate.trace.logits, self.candidate.context)
        yield from trials.run(harness, self.candidate.chosen, longest, progress)
        if on_stock and self.manifest.calls_own_kernels and instruction_set():
            del harness  # Prepacked weights take memory, so it is closed first, unless the caller keeps it.
            prepack = self.manifest.precision in ("int8", "int4")
            stock = Harness(self.draft.path, device="cpu", threads=self.threads, prepack=prepack, bodies_only=True)
            yield from trials.short(stock, "a short text without kvport's kernels")


def lower_with_facts(candidate: Candidate, manifest: Manifest, target: Target) -> tuple[Lowered, Manifest]:
    """Lower the graph to ONNX, and complete the manifest with what only that shows."""
    lowered = lower(candidate.logits, candidate.cached, target)
    facts = {
        "cache": candidate.cache if all(state.grows for state in lowered.states) else "state",
        "fused": candidate.fused,
        "states": lowered.states,
        "operators": lowered.operators,
        "batch_invariant": lowered.batch_invariant and candidate.cached,
        "packed": lowered.packed,
        "cuda_capability": lowered.cuda_capability,
        "oldest_runtime": oldest_runtime(lowered.nodes, manifest.activations),
    }
    return lowered, manifest.model_copy(update=facts)


class FloatFile:
    """Tries the planner's plans in order, and keeps the first whose file passes verification."""

    def __init__(
        self,
        loaded: LoadedModel,
        trials: Trials,
        path: Path,
        target: Target,
        options: ExportOptions,
        progress: Progress,
    ) -> None:
        self._loaded, self._trials, self._path = loaded, trials, path
        self._target, self._options, self._progress = target, options, progress
        self._why_not_faster: str | None = None

    def write(self) -> tuple[Written, Harness]:
        """Return the verified file and its open session, or raise ExportError with the reason against each plan."""
        vocabulary = self._loaded.vocabulary
        special = [*vocabulary.start_ids, *vocabulary.eos_ids]
        planner = Planner(self._trials.original, special, self._options.cache == "auto")
        reasons: dict[str, Plan] = {}  # Each with the first plan that failed for it.
        self._progress("Tracing")
        for plan in planner.plans():
            if not planner.is_promising(plan):
                continue
            failure = planner.why_not_faster(plan)
            self._why_not_faster = self._worded(failure) if failure else None
            try:
                with reporting_internal_errors():
                    traced = planner.build(plan)
                return self._with_most_fusions(replace(traced, fuses_experts=self._target.has_kernel("MoE")))
            except (Unsupported, *_WRONG_FILE) as error:
                _LOG.debug("%s: %s", plan, error)
                planner.failures[plan] = error.with_traceback(None)  # It would keep the file's session open.
                reasons.setdefault(self._worded(error), plan)
        listing = "".join(f"\n  {plan}: {reason}" for reason, plan in reasons.items())
        remedy = planner.remedy()
        shorter = ", or give a smaller --context" if remedy and "context" in remedy.options else ""
        advice = f"Change the model's code where a line is named{shorter}."
        raise ExportError(
            f"No way of exporting this model agrees with the original, so nothing was written.{listing}\n{advice}",
            remedy,
        )

    def _with_most_fusions(self, traced: Candidate) -> tuple[Written, Harness]:
        """Verify the file with all optional passes. If it fails only with them, switch off the one that is at fault."""
        suspects = tuple(graph_pass.name for graph_pass in PASSES if graph_pass.optional)
        try:
            candidate = self._after_passes(traced)
            suspects = candidate.fusions
            return self._verified(candidate)
        except _WRONG_FILE as error:
            if isinstance(error, PathDiffers) or not suspects:
                raise
            reason = self._worded(error)

        def without(*names: str) -> tuple[Written, Harness]:
            return self._verified(self._after_passes(replace(traced, switched_off=dict.fromkeys(names, reason))))

        if len(suspects) > 1:
            without(*suspects)  # Raises if the fault is not in the optional passes.
            for name in suspects:
                with suppress(Unsupported, *_WRONG_FILE):
                    return without(name)
        return without(*suspects)

    def _after_passes(self, traced: Candidate) -> Candidate:
        self._progress(f"Writing the graph {traced.method}")
        return run_passes(traced)

    def _verified(self, candidate: Candidate) -> tuple[Written, Harness]:
        with reporting_internal_errors():
            lowered, manifest = lower_with_facts(candidate, self._manifest(candidate), self._target)
            _require_options_met(manifest, self._options)
            written = Written.write(candidate, lowered, manifest, self._path, self._options.threads)
            self._progress("Verifying against the original")
            harness = written.open()
            # A file that streams its weights never ships. The smaller one that replaces it gets the stock trial.
            trials = written.trials(self._trials, harness, self._progress, on_stock=not self._target.streams_weights)
            parity = require_same_logits(trials, self._trials.original, rounds_activations(candidate.trace.logits))
        written.manifest = manifest.model_copy(update={"parity": parity})
        return written, harness

    def _worded(self, error: Exception) -> str:
        return str(error).replace(str(self._path), "the graph")

    def _manifest(self, candidate: Candidate) -> Manifest:
        loaded, vocabulary = self._loaded, self._loaded.vocabulary
        reason = "--cache none was given" if self._options.cache == "none" else self._why_not_faster
        notes = [*loaded.notes, *candidate.notes]
        if candidate.cached and not candidate.batched and reason:
            notes.append(f"Sequences run one at a time. With several, {reason}.")
        notes += [
            f"The pass for {name} is switched off. With it, {why}." for name, why in candidate.switched_off.items()
        ]
        return Manifest(
            source=loaded.source,
            family=loaded.family,
            parameters=count_parameters(loaded),
            context_length=candidate.context,
            vocab_size=self._trials.original.vocab_size,
            cache=candidate.cache,
            cache_reason=None if candidate.cached else reason,
            unbounded=candidate.unbounded,
            fixed_window=candidate.method == "as a fixed window",
            batched=candidate.batched,
            findings=candidate.findings,
            tokenizer=vocabulary.spec,
            chat_template=vocabulary.chat_template,
            special_tokens=vocabulary.special_tokens,
            start_ids=vocabulary.start_ids,
            eos_ids=vocabulary.eos_ids,
            defaults=loaded.defaults,
            notes=notes,
            evidence=loaded.evidence,
            proven=candidate.proven,
            assumed=candidate.assumed,
        )


def _require_options_met(manifest: Manifest, options: ExportOptions) -> None:
    """Refuse a file that cannot be what was asked for, before verifying it. No later plan could be, either."""
    if options.layout == "folder":
        require_plain_cache(manifest)
    if options.kv_cache and not manifest.fused["attention"]:
        raise ExportError(
            "--kv-cache int8 needs fused attention with a cache, and this model has none. Leave it out.",
            Remedy(kv_cache=None),
        )


def count_parameters(loaded: LoadedModel) -> int:
    """Count the model's weights, packed ones included, and tied ones once."""
    codes = [part.codes for part in loaded.module.modules() if isinstance(part, PackedLinear)]
    return sum({tensor.data_ptr(): tensor.numel() for tensor in [*loaded.module.parameters(), *codes]}.values())
