"""An export from a loaded model to a sealed file: verify in float32, quantize if asked, and measure."""

from dataclasses import replace
from pathlib import Path

from kvport.format.manifest import Manifest, Quality
from kvport.harness import Harness
from kvport.settings import Settings
from kvport_exporter.capture.agreement import TOLERANCE
from kvport_exporter.capture.original import Original
from kvport_exporter.errors import ParityError
from kvport_exporter.float_file import Progress, Written, write_verified
from kvport_exporter.ir.node import Node
from kvport_exporter.onnx.builder import Target
from kvport_exporter.onnx.folder import require_plain_cache
from kvport_exporter.options import ExportOptions
from kvport_exporter.passes.quantize.half import require_half_range
from kvport_exporter.passes.quantize.weights import quantize
from kvport_exporter.verify.quality import measure_quality
from kvport_exporter.verify.samples import Samples, as_batches, own_text, text_windows
from kvport_models import LoadedModel

# How many samples, and of what length.
_HELD_OUT = {"fp32": (2, 48), "fp16": (4, 128), "int8": (8, 128), "int4": (8, 128)}
_CALIBRATION = {"int8": (8, 128), "int4": (32, 256)}
_WAYS_OUT = {"int4": "--precision int8", "int8": "--precision fp16 or fp32", "fp16": "--precision fp32"}


def export_loaded(loaded: LoadedModel, path: Path, options: ExportOptions, progress: Progress) -> Written:
    Settings.resolve({}, **loaded.defaults)
    precision = options.chosen_precision
    progress("Probing the model")
    original = Original(loaded.module, loaded.context_length, loaded.vocabulary.size)
    # Other runtimes would sample a head's padding, and one of them needs an end token even where the model has none.
    vocabulary = original.vocab_size if options.layout == "folder" else None
    target = Target(options.standard_ops or options.float_on_cuda, options.device == "cuda", vocabulary)
    written, harness = write_verified(loaded, original, path, target, options, progress)
    if options.layout == "folder":
        require_plain_cache(written.manifest)
    calibration = _calibration(harness, original, options, progress)
    held_out = own_text(harness, original, *_HELD_OUT[precision], seed=1, progress=progress)
    if precision != "fp32":
        del harness
        logits = _smaller(written, options, calibration, held_out, progress)
        progress("Writing the file")
        facts = {"precision": precision, "activations": "float16" if options.half_activations else "float32"}
        written = Written.write(
            logits,
            written.manifest.model_copy(update=facts),
            path,
            replace(target, half=options.half_activations),
            options.threads,
        )
        harness = written.open()
    progress("Measuring quality")
    quality = _acceptable(measure_quality(harness, original, held_out), options)
    self_test = harness.record_self_test(held_out[0], _rounds(written.manifest))
    del harness
    written.record(quality=quality, max_kl=options.kl_limit, self_test=self_test)
    return written


def _calibration(harness: Harness, original: Original, options: ExportOptions, progress: Progress) -> Samples:
    if options.chosen_precision not in _CALIBRATION or options.calibration == "none":
        return []
    count, length = _CALIBRATION[options.chosen_precision]
    if options.calibration_text:
        return text_windows(harness.manifest, options.calibration_text, count * length, length)
    return own_text(harness, original, count, length, seed=0, progress=progress)


def _smaller(
    written: Written, options: ExportOptions, calibration: Samples, held_out: Samples, progress: Progress
) -> Node:
    logits = written.logits
    if bits := {"int8": 8, "int4": 4}.get(options.chosen_precision):
        logits = quantize(logits, bits, as_batches(calibration, written.manifest) if calibration else [], progress)
    if options.half_activations:
        progress("Checking the range of activations")
        require_half_range(logits, as_batches(held_out, written.manifest))
    return logits


def _acceptable(quality: Quality, options: ExportOptions) -> Quality:
    if quality.kl > options.kl_limit:
        other = _WAYS_OUT.get(options.chosen_precision)
        raise ParityError(
            f"In {options.chosen_precision} the predictions lie too far from the original's: KL is {quality.kl:.3g} "
            f"and the limit {options.kl_limit:g} (top-1 agreement {quality.top1_agreement:.0%}). Nothing was written. "
            f"{f'Use {other}, or raise' if other else 'Raise'} --max-kl."
        )
    return quality


def _rounds(manifest: Manifest) -> bool:
    return manifest.precision != "fp32" or (manifest.parity is not None and manifest.parity.tolerance > TOLERANCE)
