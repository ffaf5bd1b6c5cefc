"""The first, float32, file of an export: the fastest way of writing the model that agrees with the original."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from kvport.errors import ModelFileError
from kvport.format.manifest import Manifest
from kvport.format.versions import oldest_runtime
from kvport.harness import Harness
from kvport_exporter.capture.original import Original
from kvport_exporter.errors import ExportError, ParityError, Unsupported, bugs_are_fatal
from kvport_exporter.ir.experts import Experts
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.node import Node
from kvport_exporter.onnx.builder import Target
from kvport_exporter.onnx.model import lower
from kvport_exporter.onnx.writer import Draft, write
from kvport_exporter.options import ExportOptions
from kvport_exporter.passes.fuse.experts import fuse_experts
from kvport_exporter.passes.fuse.head import keep_last_in_experts
from kvport_exporter.plans import Candidate, Planner
from kvport_exporter.progress import Progress
from kvport_exporter.verify.parity import Verifier
from kvport_models import LoadedModel
from kvport_models.mapped import LARGE_MODEL
from kvport_models.packed import PackedLinear

_LOG = logging.getLogger(__name__)
_OUR_BUG = "a faster way met a bug in kvport"


@dataclass
class Written:
    """A sealed file, and the graph that it holds. Close its sessions before it is written again: they map it."""

    logits: Node
    manifest: Manifest
    draft: Draft
    threads: int | None = None

    @classmethod
    def write(cls, logits: Node, manifest: Manifest, path: Path, target: Target, threads: int | None) -> "Written":
        """Experts are fused last, so that quantization sees their layers as it does any others."""
        fused = keep_last_in_experts(fuse_experts(logits)) if target.fuses_experts else logits
        lowered, mixtures = lower(fused, manifest.cached, target), sum(isinstance(one, Experts) for one in walk(fused))
        facts: dict[str, object] = {"states": lowered.states, "operators": lowered.operators, "packed": lowered.packed}
        if mixtures or "experts" in manifest.fused:
            facts["fused"] = manifest.fused | {"experts": mixtures}
        if any(not state.grows for state in lowered.states):
            facts["cache"] = "state"
        written = cls(logits, manifest, write(lowered, path, len(manifest.model_dump_json().encode())), threads)
        written.record(**facts, oldest_runtime=oldest_runtime(lowered.model.graph.node, manifest.activations))
        return written

    def record(self, **facts: object) -> None:
        self.manifest = self.manifest.model_copy(update=facts)
        self.draft.seal(self.manifest)

    def open(self) -> Harness:
        """Prepacking would copy a large float32 file's weights into memory."""
        mapped = self.manifest.precision == "fp32" and self.manifest.parameters >= LARGE_MODEL
        return Harness(self.draft.path, device="cpu", threads=self.threads, prepack=not mapped)


def write_verified(
    loaded: LoadedModel, original: Original, path: Path, target: Target, options: ExportOptions, progress: Progress
) -> tuple[Written, Harness]:
    verifier = Verifier(original)
    planner = Planner(original, [*loaded.vocabulary.start_ids, *loaded.vocabulary.eos_ids], options.cache == "auto")
    failures: dict[str, str] = {}
    progress("Tracing")
    for plan in planner.plans():
        try:
            candidate = plan.build()
            progress(f"Writing the graph {plan.name}")
            manifest = _manifest(loaded, original, candidate, list(failures))
            allowed = target if candidate.is_fused else replace(target, fuses_experts=False)
            written = Written.write(candidate.logits, manifest, path, allowed, options.threads)
            progress("Verifying against the original")
            return written, _verified(written, verifier, candidate, progress)
        except (Unsupported, ParityError, ModelFileError) as error:
            plan.failure = error
            _LOG.debug("%s: %s", plan.name, error)
            failures.setdefault(str(error).replace(str(path), "the graph"), plan.name)
        except (RuntimeError, LookupError, ValueError, TypeError, AttributeError, AssertionError) as error:
            if bugs_are_fatal():
                raise
            plan.failure = error  # A slower plan has fewer passes, and may not meet it.
            failures.setdefault(f"{_OUR_BUG} ({type(error).__name__}: {error})", plan.name)
        plan.failure.__traceback__ = None  # It would keep the file's session open.
    reasons = "".join(f"\n  {name}: {reason}" for reason, name in failures.items())
    raise ExportError(
        f"No way of exporting this model agrees with the original, so nothing was written.{reasons}\n"
        "Change the line that is named, or try the same command with a smaller --context."
    )


def _verified(written: Written, verifier: Verifier, candidate: Candidate, progress: Progress) -> Harness:
    harness = written.open()
    parity = verifier.verify(harness, candidate.tolerance, candidate.chosen, progress)
    written.manifest = written.manifest.model_copy(update={"parity": parity})
    return harness


def _manifest(loaded: LoadedModel, original: Original, candidate: Candidate, reasons: list[str]) -> Manifest:
    vocabulary, cached = loaded.vocabulary, candidate.cache != "none"
    notes = [*loaded.notes, *candidate.notes]
    if cached and not candidate.batched and reasons:
        notes.append(f"Sequences run one at a time. With several, {reasons[0]}.")
    if cached and not candidate.is_fused and reasons:
        notes.append(f"Nothing is fused. With fusions, {reasons[-1]}.")
    notes += [
        f"This file is slower than it should be, as {why}. Please report that." for why in reasons if _OUR_BUG in why
    ]
    return Manifest(
        source=loaded.source,
        family=loaded.family,
        parameters=count_parameters(loaded),
        context_length=candidate.context,
        vocab_size=original.vocab_size,
        cache=candidate.cache,
        cache_reason=None if cached else next(iter(reasons), "--cache none was given"),
        unbounded=candidate.unbounded,
        fixed_window=candidate.fixed_window,
        batched=candidate.batched,
        findings=candidate.findings,
        tokenizer=vocabulary.spec,
        chat_template=vocabulary.chat_template,
        special_tokens=vocabulary.special_tokens,
        start_ids=vocabulary.start_ids,
        eos_ids=vocabulary.eos_ids,
        defaults=loaded.defaults,
        fused=candidate.fused,
        notes=notes,
        proven=candidate.proven,
        assumed=candidate.assumed,
    )


def count_parameters(loaded: LoadedModel) -> int:
    codes = [part.codes for part in loaded.module.modules() if isinstance(part, PackedLinear)]
    return sum({tensor.data_ptr(): tensor.numel() for tensor in [*loaded.module.parameters(), *codes]}.values())
