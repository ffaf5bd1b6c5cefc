"""The first, float32, file of an export: the fastest way of writing the model that agrees with the original."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvport.errors import ModelFileError
from kvport.format.manifest import Manifest
from kvport.harness import Harness
from kvport_exporter.capture.original import Original
from kvport_exporter.capture.probe import probe
from kvport_exporter.errors import ExportError, ParityError, Unsupported
from kvport_exporter.ir.node import Node
from kvport_exporter.onnx.builder import Target
from kvport_exporter.onnx.model import lower
from kvport_exporter.onnx.writer import Draft, write
from kvport_exporter.plans import Candidate, Planner
from kvport_exporter.verify.parity import Verifier
from kvport_models import LoadedModel
from kvport_models.packed import PackedLinear

Progress = Callable[[str], None]


@dataclass
class Written:
    """A sealed file, and the graph that it holds. Close its sessions before it is written again: they map it."""

    logits: Node
    manifest: Manifest
    draft: Draft

    @classmethod
    def write(cls, logits: Node, manifest: Manifest, path: Path, target: Target) -> "Written":
        lowered = lower(logits, manifest.cached, target)
        facts = {"states": lowered.states, "operators": lowered.operators, "packed": lowered.packed}
        written = cls(logits, manifest, write(lowered, path, len(manifest.model_dump_json().encode())))
        written.record(**facts)
        return written

    def record(self, **facts: object) -> None:
        self.manifest = self.manifest.model_copy(update=facts)
        self.draft.seal(self.manifest)

    def open(self) -> Harness:
        return Harness(self.draft.path, device="cpu")


def write_verified(
    loaded: LoadedModel, original: Original, path: Path, target: Target, progress: Progress
) -> tuple[Written, Harness]:
    verifier = Verifier(original)
    failures: dict[str, str] = {}
    changes = probe(original)
    progress("Tracing")
    for plan in Planner(original, changes).plans():
        try:
            progress(f"Building the graph {plan.name}")
            candidate = plan.build()
            written = Written.write(
                candidate.logits, _manifest(loaded, original, candidate, list(failures)), path, target
            )
            progress("Verifying against the original")
            return written, _verified(written, verifier, candidate.tolerance)
        except (Unsupported, ParityError, ModelFileError) as error:
            failures.setdefault(str(error).replace(str(path), "the graph"), plan.name)
        except (RuntimeError, LookupError, ValueError, TypeError) as error:
            # A graph that one of our passes did not foresee. A slower plan has fewer of them.
            failures.setdefault(f"a step of the exporter failed with {type(error).__name__}: {error}", plan.name)
    reasons = "".join(f"\n  {name}: {reason}" for reason, name in failures.items())
    raise ExportError(f"No way of exporting this model agrees with the original, so nothing was written.{reasons}")


def _verified(written: Written, verifier: Verifier, tolerance: float) -> Harness:
    harness = written.open()
    written.manifest = written.manifest.model_copy(update={"parity": verifier.verify(harness, tolerance)})
    return harness


def _manifest(loaded: LoadedModel, original: Original, candidate: Candidate, reasons: list[str]) -> Manifest:
    vocabulary = loaded.vocabulary
    notes = [*loaded.notes, *candidate.notes]
    if candidate.cached and not candidate.batched and reasons:
        notes.append(f"Rows run one at a time. With several, {reasons[0]}.")
    return Manifest(
        source=loaded.source,
        family=loaded.family,
        parameters=_count_parameters(loaded),
        context_length=candidate.context,
        vocab_size=original.vocab_size,
        cache="kv" if candidate.cached else "none",
        cache_reason=None if candidate.cached else reasons[0],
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
    )


def _count_parameters(loaded: LoadedModel) -> int:
    codes = [part.codes for part in loaded.module.modules() if isinstance(part, PackedLinear)]
    return sum({tensor.data_ptr(): tensor.numel() for tensor in [*loaded.module.parameters(), *codes]}.values())
