"""Makes token sequences to calibrate and measure on, from the model's own generations or the user's text."""

from pathlib import Path

import numpy as np
import torch

from kvport.format.manifest import Manifest
from kvport.harness import Harness, load_tokenizer
from kvport.text_input import read_text
from kvport_exporter.capture.reference.original import Original
from kvport_exporter.errors import ExportError
from kvport_exporter.options import ExportOptions
from kvport_exporter.progress import Counted, Progress, silent

Samples = list[list[int]]

_UNCACHED_LENGTH = 64  # Without a cache, generating takes time in the square of the length.
_BATCH_TOKENS = 256
_CHARACTERS_A_TOKEN = 64  # Far more than any tokenizer packs, so a huge file is not encoded whole.

# How many samples, and of what length.
_HELD_OUT = {"fp32": (2, 48), "fp16": (4, 128), "int8": (8, 128), "int4": (8, 128)}
_CALIBRATION = {"int8": (8, 128), "int4": (32, 256)}
_LONG_TEXT = (16, 128)  # Joined into one text, to measure an int8 KV cache on.
_MOST_GENERATED = 4096  # Tokens to calibrate on. Generating one takes longer than all else that is done with it.
# Each decode step reads the whole model, so past this many weights the samples are shorter, and 16 share a step.
_SLOW_MODEL = 500_000_000
_SHORT_HELD_OUT = {"fp32": (4, 16), "fp16": (8, 32), "int8": (11, 48), "int4": (16, 32)}
_SHORT_CALIBRATION = {"int8": (5, 48), "int4": (32, 256)}


def export_samples(
    harness: Harness, original: Original, options: ExportOptions, progress: Progress
) -> tuple[Samples, Samples]:
    """Make an export's samples: those to calibrate on, if it calibrates, and others to measure its quality on."""
    manifest = harness.manifest
    is_slow = manifest.parameters > _SLOW_MODEL and not options.kv_cache
    held_out_sizes = _SHORT_HELD_OUT if is_slow else _HELD_OUT
    count, length = _LONG_TEXT if options.kv_cache else held_out_sizes[options.chosen_precision]
    calibration: Samples = []
    shared = 0  # Calibration samples that are generated in one batch with the held-out ones.
    if precision := options.chosen_precision if options.calibrates else options.kv_cache:
        if options.calibration_text:
            windows, size = _CALIBRATION[precision]
            calibration = text_windows(manifest, options.calibration_text, windows * size, size)
        else:
            windows, size = (_SHORT_CALIBRATION if is_slow else _CALIBRATION)[precision]
            size = _possible_length(manifest, size)
            windows = min(windows, _MOST_GENERATED // size)
            if size == _possible_length(manifest, length):
                shared = windows
            else:
                calibration = own_text(harness, original, windows, size, seed=0, progress=progress)
    generated = own_text(harness, original, count + shared, length, seed=1, progress=progress)
    held_out = generated[:count]
    if options.kv_cache:
        held_out = _windows([token for ids in held_out for token in ids], manifest.context_length)
    return calibration or generated[count:], held_out


def own_text(
    harness: Harness,
    original: Original,
    count: int,
    length: int,
    seed: int,
    progress: Progress = silent,
) -> Samples:
    """Generate samples with the file. Each starts from a random token, which varies them more than a start token."""
    length = _possible_length(harness.manifest, length)
    samples = original.random_ids(count, 1, seed).tolist()
    events = harness.sample_text(samples, length - 1, seed)
    for done, event in enumerate(events):
        if event.result:
            samples[event.prompt_index] = samples[event.prompt_index] + event.result.token_ids
        if not done % count:
            progress(Counted("Generating sample text", done, count * length))
    return list(samples)


def _possible_length(manifest: Manifest, length: int) -> int:
    """Shorten a sample's length to what this file can generate."""
    return min(length, manifest.context_length, length if manifest.cached else _UNCACHED_LENGTH)


def text_windows(manifest: Manifest, path: Path, tokens: int, length: int) -> Samples:
    """Read the first `tokens` tokens of a text file, and cut them into samples of `length`."""
    ids = load_tokenizer(manifest.tokenizer).encode(read_text(path)[: _CHARACTERS_A_TOKEN * tokens])[:tokens]
    if len(ids) < 2:
        raise ExportError(f"{path} holds fewer than two tokens. Give a longer text.")
    return _windows(ids, min(length, manifest.context_length))


def _windows(ids: list[int], length: int) -> Samples:
    """Cut a text into samples. A single token at its end is dropped, as it predicts nothing that is known."""
    return [ids[start : start + length] for start in range(0, len(ids) - 1, length)]


def as_batches(samples: Samples, manifest: Manifest) -> list[torch.Tensor]:
    """Stack samples into batches that the graph takes. A fixed window is filled by repeating the sample."""
    if manifest.fixed_window:
        samples = [np.resize(ids, manifest.context_length).tolist() for ids in samples]
    return in_batches(samples, manifest.batched)


def in_batches(samples: Samples, batched: bool) -> list[torch.Tensor]:
    """Stack samples into batches of about 256 tokens. Only the last samples may be shorter than the first."""
    count = max(_BATCH_TOKENS // len(samples[0]), 1) if batched else 1
    whole = [ids for ids in samples if len(ids) == len(samples[0])]
    return [*torch.tensor(whole).split(count), *(torch.tensor([ids]) for ids in samples[len(whole) :])]
