"""An export from a loaded model to a sealed file: verify in float32, quantize if asked, and measure."""

import gc
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from kvport.format.manifest import Manifest, Quality
from kvport.format.versions import EXPERTS, release
from kvport.harness import Harness, runtime_version
from kvport.settings import Settings
from kvport_exporter.capture.agreement import TOLERANCE
from kvport_exporter.capture.original import Original
from kvport_exporter.errors import ParityError
from kvport_exporter.float_file import Written, count_parameters, write_verified
from kvport_exporter.ir.node import Node
from kvport_exporter.onnx.builder import Target
from kvport_exporter.onnx.folder import require_plain_cache
from kvport_exporter.options import ExportOptions
from kvport_exporter.passes.quantize.cache import with_int8_cache
from kvport_exporter.passes.quantize.dial import within_kl
from kvport_exporter.passes.quantize.half import require_half_range
from kvport_exporter.passes.quantize.weights import quantize
from kvport_exporter.progress import Progress, counting
from kvport_exporter.resources import require_room
from kvport_exporter.verify.quality import Prediction, compare, predictions
from kvport_exporter.verify.samples import Samples, as_batches, export_samples
from kvport_models import LoadedModel
from kvport_models.mapped import LARGE_MODEL

_WAYS_OUT = {"int4": "--precision int8", "int8": "--precision fp16 or fp32", "fp16": "--precision fp32"}
_WINDOW_SLACK = 128  # A local layer's cache is moved down once in so many steps.


def export_loaded(loaded: LoadedModel, path: Path, options: ExportOptions, progress: Progress) -> Written:
    Settings.resolve({}, **loaded.defaults)
    parameters = count_parameters(loaded)
    require_room(parameters, options, path.parent)
    progress("Probing the model")
    original = Original(loaded.module, loaded.context_length, loaded.vocabulary.size)
    target = _target(options, original)
    streams = parameters >= LARGE_MODEL and options.chosen_precision != "fp32" and not target.standard_ops
    written, harness = write_verified(
        loaded, original, path, replace(target, streams_weights=streams), options, progress
    )
    gc.collect()  # The logits of verification are as large as a small model.
    if options.layout == "folder":
        require_plain_cache(written.manifest)
    calibration, held_out = export_samples(harness, original, options, progress)
    expected = predictions(original, held_out, written.manifest.batched, progress)
    if options.chosen_precision == "fp32" and not options.kv_cache:
        _measure(written, harness, expected, progress)
        del harness
    else:
        del harness
        written.draft.remove()
        target = replace(target, half=options.half_activations, fuses_experts="experts" in written.manifest.fused)
        written = _smaller(written, target, options, calibration, expected, progress)
    _require_acceptable(_quality(written), options)
    progress("Sealing the file")
    written.record(max_kl=options.kl_limit)
    return written


def _target(options: ExportOptions, original: Original) -> Target:
    is_folder, cuda = options.layout == "folder", options.device == "cuda"
    portable = options.standard_ops or is_folder or cuda or options.half_activations
    return Target(
        standard_ops=options.standard_ops or options.float_on_cuda,
        cuda=cuda,
        # Other runtimes would sample a head's padding, and one of them needs an end token even where there is none.
        vocabulary=original.vocab_size if is_folder else None,
        fuses_experts=not portable and release(runtime_version()) >= release(EXPERTS),
    )


def _smaller(
    verified: Written,
    target: Target,
    options: ExportOptions,
    calibration: Samples,
    expected: list[Prediction],
    progress: Progress,
) -> Written:
    activations = "float16" if target.half else "float32"
    manifest = verified.manifest.model_copy(update={"precision": options.chosen_precision, "activations": activations})

    @lru_cache(maxsize=1)
    def tried(logits: Node) -> Written:
        """Replaces the file. A search's last trial is often its answer."""
        if target.half:
            progress("Checking the range of activations")
            require_half_range(logits, as_batches([ids for ids, _ in expected], manifest))
        progress("Writing the file")
        written = Written.write(logits, manifest, verified.draft.path, target, options.threads)
        _measure(written, written.open(), expected, progress)
        return written

    def kl_of(logits: Node) -> float:
        return _quality(tried(logits)).kl

    logits, batches = verified.logits, as_batches(calibration, manifest) if calibration else []
    if options.kv_cache:
        logits = with_int8_cache(logits, batches, manifest.context_length, _WINDOW_SLACK, progress)
    if options.target_kl:
        logits = within_kl(logits, options.target_kl, batches, kl_of, progress, target.fuses_experts)
    elif bits := {"int8": 8, "int4": 4}.get(options.chosen_precision):
        logits = quantize(logits, bits, batches if options.calibrates else [], progress, target.fuses_experts)
    return tried(logits)


def _measure(written: Written, harness: Harness, expected: list[Prediction], progress: Progress) -> None:
    quality = compare(harness, counting(expected, "Measuring quality", progress))
    self_test = harness.record_self_test(expected[0][0], _rounds(written.manifest))
    written.manifest = written.manifest.model_copy(update={"quality": quality, "self_test": self_test})


def _quality(written: Written) -> Quality:
    assert written.manifest.quality
    return written.manifest.quality


def _require_acceptable(quality: Quality, options: ExportOptions) -> None:
    if options.target_kl and quality.kl > options.target_kl:
        raise ParityError(
            f"No mix of 4 and 8 bits is within --target-kl {options.target_kl:g}: with 8 bits throughout, KL is "
            f"{quality.kl:.3g}. Nothing was written. Raise the target, or use --precision fp16 or fp32 without it."
        )
    if quality.kl > options.kl_limit:
        other = _WAYS_OUT.get(options.chosen_precision, "no --kv-cache" if options.kv_cache else None)
        raise ParityError(
            f"In {options.chosen_precision} the predictions lie too far from the original's: KL is {quality.kl:.3g} "
            f"and the limit {options.kl_limit:g} (top-1 agreement {quality.top1_agreement:.0%}). Nothing was written. "
            f"{f'Use {other}, or raise' if other else 'Raise'} --max-kl."
        )


def _rounds(manifest: Manifest) -> bool:
    is_packed = manifest.precision != "fp32" or any(state.dtype == "int8" for state in manifest.states)
    return is_packed or (manifest.parity is not None and manifest.parity.tolerance > TOLERANCE)
