"""Token sequences to calibrate and measure on: the model's own writing, or the user's text."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from kvport.format.manifest import Manifest
from kvport.harness import Harness, load_tokenizer
from kvport.text_input import read_text
from kvport_exporter.capture.original import Original
from kvport_exporter.errors import ExportError

Samples = list[list[int]]

_UNCACHED_LENGTH = 64  # Without a cache, writing takes time in the square of the length.
_BATCH_TOKENS = 256
_CHARACTERS_A_TOKEN = 64  # Far more than any tokenizer packs, so a huge file is not encoded whole.


def own_text(
    harness: Harness,
    original: Original,
    count: int,
    length: int,
    seed: int,
    progress: Callable[[str], None] | None = None,
) -> Samples:
    """Each sample starts from a random token, which spreads them over more subjects than a start token does."""
    manifest = harness.manifest
    length = min(length, manifest.context_length, length if manifest.cached else _UNCACHED_LENGTH)
    samples = original.random_ids(count, 1, seed).tolist()
    events = harness.write_text(samples, length - 1, seed)
    for written, event in enumerate(events):
        if event.result:
            samples[event.prompt_index] = samples[event.prompt_index] + event.result.token_ids
        if progress and not written % 64:
            progress(f"Writing sample text ({written:,} of {count * length:,} tokens)")
    return list(samples)


def text_windows(manifest: Manifest, path: Path, tokens: int, length: int) -> Samples:
    """The file's first `tokens` tokens, cut into windows."""
    ids = load_tokenizer(manifest.tokenizer).encode(read_text(path)[: _CHARACTERS_A_TOKEN * tokens])[:tokens]
    if len(ids) < 2:
        raise ExportError(f"{path} holds fewer than two tokens. Give a longer text.")
    length = min(length, manifest.context_length)
    return [ids[start : start + length] for start in range(0, len(ids) - 1, length)]


def as_batches(samples: Samples, manifest: Manifest) -> list[torch.Tensor]:
    """In shapes that the graph takes. A fixed window is filled by repeating the sample."""
    if manifest.fixed_window:
        samples = [np.resize(ids, manifest.context_length).tolist() for ids in samples]
    rows = max(_BATCH_TOKENS // len(samples[0]), 1) if manifest.batched else 1
    whole = [ids for ids in samples if len(ids) == len(samples[0])]
    return [*torch.tensor(whole).split(rows), *(torch.tensor([ids]) for ids in samples[len(whole) :])]
