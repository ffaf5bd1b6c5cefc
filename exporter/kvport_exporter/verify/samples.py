"""Token sequences to calibrate and measure on: the model's own writing, or the user's text."""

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

_UNCACHED_LENGTH = 64  # Without a cache, writing takes time in the square of the length.
_BATCH_TOKENS = 256
_CHARACTERS_A_TOKEN = 64  # Far more than any tokenizer packs, so a huge file is not encoded whole.

# How many samples, and of what length.
_HELD_OUT = {"fp32": (2, 48), "fp16": (4, 128), "int8": (8, 128), "int4": (8, 128)}
_CALIBRATION = {"int8": (8, 128), "int4": (32, 256)}
# Each step of writing reads the whole model, so past this many weights the samples are shorter. The kernel takes
# 16 sequences at a time, and one more costs as much as another 16.
_SLOW_WRITER = 500_000_000
_SHORT_HELD_OUT = {"fp32": (4, 16), "fp16": (8, 32), "int8": (11, 48), "int4": (16, 32)}
_SHORT_CALIBRATION = {"int8": (5, 48), "int4": (32, 256)}
_LONG_TEXT = (16, 128)  # Joined into one, to measure an 8-bit cache on.


def export_samples(
    harness: Harness, original: Original, options: ExportOptions, progress: Progress
) -> tuple[Samples, Samples]:
    """To calibrate on, and to measure on."""
    manifest, slow = harness.manifest, harness.manifest.parameters > _SLOW_WRITER
    need = options.chosen_precision if options.calibrates else options.kv_cache
    count, length = (
        _LONG_TEXT if options.kv_cache else (_SHORT_HELD_OUT if slow else _HELD_OUT)[options.chosen_precision]
    )
    calibration: Samples = []
    more = 0
    if need and options.calibration_text:
        windows, size = _CALIBRATION[need]
        calibration = text_windows(manifest, options.calibration_text, windows * size, size)
    elif need:
        sizes = (_SHORT_CALIBRATION if slow and not options.kv_cache else _CALIBRATION)[need]
        if sizes[1] == length:  # They can share their steps with the others.
            more = sizes[0]
        else:
            calibration = own_text(harness, original, *sizes, seed=0, progress=progress)
    written = own_text(harness, original, count + more, length, seed=1, progress=progress)
    held_out = written[:count]
    if options.kv_cache:
        held_out = _windows([token for ids in held_out for token in ids], manifest.context_length)
    return calibration or written[count:], held_out


def own_text(
    harness: Harness,
    original: Original,
    count: int,
    length: int,
    seed: int,
    progress: Progress = silent,
) -> Samples:
    """Each sample starts from a random token, which spreads them over more subjects than a start token does."""
    manifest = harness.manifest
    length = min(length, manifest.context_length, length if manifest.cached else _UNCACHED_LENGTH)
    samples = original.random_ids(count, 1, seed).tolist()
    events = harness.sample_text(samples, length - 1, seed)
    for written, event in enumerate(events):
        if event.result:
            samples[event.prompt_index] = samples[event.prompt_index] + event.result.token_ids
        if not written % count:
            progress(Counted("Writing sample text", written, count * length))
    return list(samples)


def text_windows(manifest: Manifest, path: Path, tokens: int, length: int) -> Samples:
    """The file's first `tokens` tokens, cut into windows."""
    ids = load_tokenizer(manifest.tokenizer).encode(read_text(path)[: _CHARACTERS_A_TOKEN * tokens])[:tokens]
    if len(ids) < 2:
        raise ExportError(f"{path} holds fewer than two tokens. Give a longer text.")
    return _windows(ids, min(length, manifest.context_length))


def _windows(ids: list[int], length: int) -> Samples:
    return [ids[start : start + length] for start in range(0, len(ids) - 1, length)]


def as_batches(samples: Samples, manifest: Manifest) -> list[torch.Tensor]:
    """In shapes that the graph takes. A fixed window is filled by repeating the sample."""
    if manifest.fixed_window:
        samples = [np.resize(ids, manifest.context_length).tolist() for ids in samples]
    return in_batches(samples, manifest.batched)


def in_batches(samples: Samples, batched: bool) -> list[torch.Tensor]:
    """Only the last samples may be shorter than the first."""
    count = max(_BATCH_TOKENS // len(samples[0]), 1) if batched else 1
    whole = [ids for ids in samples if len(ids) == len(samples[0])]
    return [*torch.tensor(whole).split(count), *(torch.tensor([ids]) for ids in samples[len(whole) :])]
