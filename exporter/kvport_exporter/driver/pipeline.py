"""An export from a loaded model to a sealed file.

The model is first written and verified in float32. If another precision was asked for, that file generates the samples
for calibration and is replaced by a smaller one, which meets the trials of verification again.
"""

import gc
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from kvport.format.manifest import Quality
from kvport.format.versions import is_available
from kvport.harness import Harness
from kvport.settings import file_defaults
from kvport_common.errors import Remedy
from kvport_common.mapped import LARGE_MODEL
from kvport_exporter.capture.reference.agreement import TOLERANCE
from kvport_exporter.capture.reference.original import Original
from kvport_exporter.driver.candidate import with_weights_of
from kvport_exporter.driver.float_file import FloatFile, Written, count_parameters, lower_with_facts
from kvport_exporter.driver.resources import require_room
from kvport_exporter.errors import ExportError, ParityError
from kvport_exporter.ir.node import Node
from kvport_exporter.onnx.builder import Target
from kvport_exporter.options import ExportOptions
from kvport_exporter.passes.quantize.float16 import require_half_range
from kvport_exporter.passes.quantize.kv_cache import with_int8_cache
from kvport_exporter.passes.quantize.target_kl import within_kl
from kvport_exporter.passes.quantize.weights import quantize
from kvport_exporter.progress import Progress, counting, in_phase
from kvport_exporter.verify.inputs import MAX_LENGTH
from kvport_exporter.verify.parity import require_same_predictions
from kvport_exporter.verify.quality import WORST, Prediction, compare, predictions
from kvport_exporter.verify.samples import Samples, as_batches, export_samples
from kvport_exporter.verify.trials import Trials
from kvport_models import LoadedModel

_MORE_PRECISE = {"int4": "int8", "int8": "fp32", "fp16": "fp32"}
_WINDOW_SLACK = 128  # A sliding window's int8 cache drops its old keys once in so many decode steps.
_MANY_LOGITS = 1 << 24


def export_loaded(loaded: LoadedModel, path: Path, options: ExportOptions, overall: Progress) -> Written:
    """Write the model to `path`, or raise ExportError. `overall` is told of each stage and of its phase."""
    file_defaults({}, loaded.defaults)
    parameters = count_parameters(loaded)
    require_room(parameters, options, path.parent)
    progress = in_phase(overall, 2, options.phases)
    progress("Probing the model")
    original = Original(loaded.module, loaded.context_length, loaded.vocabulary.size, loaded.unsimplified)
    trials, target = Trials(original), _target(options, original)
    streams = parameters >= LARGE_MODEL and options.chosen_precision != "fp32" and not target.standard_ops
    written, harness = FloatFile(
        loaded, trials, path, replace(target, streams_weights=streams), options, progress
    ).write()
    if original.vocab_size * min(original.context, MAX_LENGTH) >= _MANY_LOGITS:
        gc.collect()  # It frees what verification left behind, but would be a third of a tiny model's export.
    progress = in_phase(overall, 3, options.phases)
    calibration, held_out = export_samples(harness, original, options, progress)
    expected = predictions(original, held_out, written.manifest.batched, progress)
    if options.is_exact:
        _measure(written, harness, expected, progress)
        del harness
        _require_acceptable(_quality(written), options)
    else:
        del harness
        written.draft.remove()
        target = replace(target, half=options.half_activations, rounds_weights=options.chosen_precision == "fp16")
        progress = in_phase(overall, 4, options.phases)
        written = _smaller(written, target, options, calibration, expected, progress)
        _require_acceptable(_quality(written), options)
        progress = in_phase(overall, 5, options.phases)
        _require_trials_passed(written, trials, options, progress)
    progress("Sealing the file")
    written.record(max_kl=min(options.kl_limit, WORST))
    return written


def _target(options: ExportOptions, original: Original) -> Target:
    """Describe what the file is for, and refuse an option that the installed ONNX Runtime cannot run."""
    is_folder = options.layout == "folder"
    target = Target(
        standard_ops=options.standard_ops,
        cuda=options.device == "cuda",
        float_on_cuda=options.float_on_cuda,
        # Other runtimes would sample a head's padding, and one of them needs an end token even where there is none.
        vocabulary=original.vocab_size if is_folder else None,
        portable=is_folder,
    )
    if options.kv_cache and not is_available(target.runtime, "GroupQueryAttention", "k_quant_type"):
        raise ExportError(
            f"--kv-cache int8 needs a newer ONNX Runtime than {target.runtime}. Upgrade it, or leave the flag out.",
            Remedy(kv_cache=None),
        )
    return target


def _smaller(
    verified: Written,
    target: Target,
    options: ExportOptions,
    calibration: Samples,
    expected: list[Prediction],
    progress: Progress,
) -> Written:
    """Replace the verified float32 file by one in the precision that was asked for, and measure it."""
    activations = "float16" if target.half else "float32"
    manifest = verified.manifest.model_copy(update={"precision": options.chosen_precision, "activations": activations})

    @lru_cache(maxsize=1)
    def measured(logits: Node) -> Written:
        """Write and measure one version. A search's last attempt is often its answer."""
        if target.half:
            progress("Checking the range of activations")
            require_half_range(logits, as_batches([ids for ids, _ in expected], manifest))
        progress("Writing the file")
        candidate = with_weights_of(logits, verified.candidate)
        written = Written.write(
            candidate, *lower_with_facts(candidate, manifest, target), verified.draft.path, options.threads
        )
        _measure(written, written.open(), expected, progress)
        return written

    def kl_of(logits: Node) -> float:
        return _quality(measured(logits)).kl

    logits, fuses_experts = verified.candidate.before_quantization, "experts" in manifest.fused
    assert logits
    batches = as_batches(calibration, manifest) if calibration else []
    if options.kv_cache:
        drops_old_keys = is_available(target.runtime, "GroupQueryAttention", "sliding_window_cache")
        slack = _WINDOW_SLACK if drops_old_keys else manifest.context_length
        logits = with_int8_cache(logits, batches, manifest.context_length, slack, progress)
    if options.target_kl:
        logits = within_kl(logits, options.kl_limit, batches, kl_of, progress, fuses_experts)
    elif bits := {"int8": 8, "int4": 4}.get(options.chosen_precision):
        logits = quantize(logits, bits, batches if options.calibrates else [], progress, fuses_experts)
    return measured(logits)


def _measure(written: Written, harness: Harness, expected: list[Prediction], progress: Progress) -> None:
    """Measure the file's quality, and record that and its self-test in the manifest."""
    manifest = written.manifest
    quality = compare(harness, counting(expected, "Measuring quality", progress))
    is_packed = manifest.precision != "fp32" or any(state.dtype == "int8" for state in manifest.states)
    rounds = is_packed or (manifest.parity is not None and manifest.parity.tolerance > TOLERANCE)
    self_test = harness.record_self_test(expected[0][0], rounds)
    written.manifest = manifest.model_copy(update={"quality": quality, "self_test": self_test})


def _quality(written: Written) -> Quality:
    assert written.manifest.quality
    return written.manifest.quality


def _require_acceptable(quality: Quality, options: ExportOptions) -> None:
    """Raise ParityError if the measured KL is past the target or the limit."""
    if options.target_kl and quality.kl > options.target_kl:
        raise ParityError(
            f"No mix of 4 and 8 bits is within --target-kl {options.target_kl:g}: with 8 bits throughout, KL is "
            f"{quality.kl:.3g}. Nothing was written. Raise the target, or use --precision fp32 without it.",
            _more_precise(options, "fp32")[1],
        )
    if quality.kl > options.kl_limit:
        advice, remedy = _more_precise(options)
        raise ParityError(
            f"In {options.chosen_precision} the predictions lie too far from the original's: KL is {quality.kl:.3g} "
            f"and the limit {options.kl_limit:g} (top-1 agreement {quality.top1_agreement:.0%}). Nothing was written. "
            + ("Raise --max-kl." if options.is_exact else f"{advice}, or raise --max-kl."),
            remedy,
        )


def _require_trials_passed(written: Written, trials: Trials, options: ExportOptions, progress: Progress) -> None:
    """Run the trials of verification again on the file that ships, which has other kernels than the verified one."""
    try:
        limit = max(options.kl_limit, options.default_kl_limit)
        require_same_predictions(written.trials(trials, written.open(), progress), limit)
    except ParityError as error:
        advice, remedy = _more_precise(options)
        kind = f"In {options.chosen_precision}{' with an int8 cache' if options.kv_cache else ''}"
        raise ParityError(f"{kind}, {error}. Nothing was written. {advice}, or a smaller --context.", remedy) from None


def _more_precise(options: ExportOptions, precision: str | None = None) -> tuple[str, Remedy]:
    """Suggest the next more precise export, in words and as a remedy."""
    precision = precision or _MORE_PRECISE.get(options.chosen_precision)
    if precision is None:
        return "Leave out --kv-cache", Remedy(kv_cache=None, calibration_text=None)
    unused = {"calibration_text": None} if precision == "fp32" and not options.kv_cache else {}
    return f"Use --precision {precision}", Remedy(precision=precision, target_kl=None, **unused)
