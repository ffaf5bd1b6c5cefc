"""An export from start to end: probe, build, verify, quantize, measure, seal."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvport.errors import ModelFileError
from kvport.manifest import Manifest
from kvport.self_test import record_self_test
from kvport.session import Session
from kvport.settings import Settings
from kvport_exporter.errors import ExportError, ParityError, Unsupported
from kvport_exporter.graph.node import Node
from kvport_exporter.lower.builder import Target
from kvport_exporter.lower.model import lower
from kvport_exporter.lower.writer import Draft, write
from kvport_exporter.options import ExportOptions
from kvport_exporter.original import Original
from kvport_exporter.plans import Candidate, Planner
from kvport_exporter.probe import probe
from kvport_exporter.quality import measure_quality
from kvport_exporter.samples import own_text
from kvport_exporter.verify import Verifier
from kvport_models import LoadedModel
from kvport_models.packed import PackedLinear

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Written:
    """A sealed file, and the graph that it holds."""

    draft: Draft
    manifest: Manifest
    logits: Node

    def open(self) -> Session:
        return Session(self.draft.path, device="cpu")

    def knowing(self, **facts: object) -> "Written":
        return Written(self.draft, self.manifest.model_copy(update=facts), self.logits)


class Export:
    def __init__(self, loaded: LoadedModel, options: ExportOptions, progress: Progress) -> None:
        self._loaded = loaded
        self._options = options
        self._progress = progress
        self._target = Target(options.standard_ops, options.device == "cuda")
        Settings.resolve({}, **loaded.defaults)
        progress("Probing the model")
        self._original = Original(loaded.module, loaded.context_length, loaded.vocabulary.size)

    def to_file(self, path: Path) -> Manifest:
        written, session = self._first_that_verifies(path)
        self._progress("Measuring quality")
        samples = own_text(session, 2, 48, seed=1)
        quality = measure_quality(session, self._original, samples)
        written = written.knowing(
            quality=quality, self_test=record_self_test(session, samples[0], written.manifest.parity.tolerance > 1e-4)
        )
        del session
        written.draft.seal(written.manifest)
        return written.manifest

    def _first_that_verifies(self, path: Path) -> tuple[Written, Session]:
        verifier = Verifier(self._original)
        failures: dict[str, str] = {}
        for plan in Planner(self._original, probe(self._original)).plans():
            try:
                self._progress(f"Building the graph {plan.name}")
                candidate = plan.build()
                written = self._write(candidate.logits, self._manifest(candidate, failures), path)
                self._progress("Verifying against the original")
                session = written.open()
                return written.knowing(parity=verifier.verify(session, candidate.tolerance)), session
            except (Unsupported, ParityError, ModelFileError) as error:
                failures.setdefault(str(error).replace(str(path), "the graph"), plan.name)
        reasons = "".join(f"\n  {name}: {reason}" for reason, name in failures.items())
        raise ExportError(f"No way of exporting this model agrees with the original, so nothing was written.{reasons}")

    def _write(self, logits: Node, manifest: Manifest, path: Path) -> Written:
        self._progress("Writing the file")
        lowered = lower(logits, manifest.cache == "kv", self._target)
        manifest = manifest.model_copy(update={"states": lowered.states, "operators": lowered.operators})
        draft = write(lowered, path, len(manifest.model_dump_json().encode()))
        draft.seal(manifest)
        return Written(draft, manifest, logits)

    def _manifest(self, candidate: Candidate, failures: dict[str, str]) -> Manifest:
        loaded, vocabulary = self._loaded, self._loaded.vocabulary
        notes = [*loaded.notes, *candidate.notes]
        reasons = list(failures)
        if candidate.cached and not candidate.batched and reasons:
            notes.append(f"Rows run one at a time. With several, {reasons[0]}.")
        return Manifest(
            source=loaded.source,
            family=loaded.family,
            parameters=count_parameters(loaded),
            context_length=candidate.context,
            vocab_size=self._original.vocab_size,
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


def count_parameters(loaded: LoadedModel) -> int:
    tensors = [
        *loaded.module.parameters(),
        *(part.codes for part in loaded.module.modules() if isinstance(part, PackedLinear)),
    ]
    return sum({tensor.data_ptr(): tensor.numel() for tensor in tensors}.values())
