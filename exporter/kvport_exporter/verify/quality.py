"""How far a file's predictions lie from the original's, on text."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import torch

from kvport.format.manifest import Quality
from kvport.harness import Harness
from kvport_common.mapped import on_disk
from kvport_exporter.capture.reference.agreement import kl_by_position
from kvport_exporter.capture.reference.original import Original
from kvport_exporter.progress import Progress, counting, silent
from kvport_exporter.verify.samples import Samples, in_batches

Prediction = tuple[list[int], torch.Tensor]
"""A sample, and the original's logits for it."""

_STEPS = 4  # Each sample ends token by token, as one row takes other kernels than many.


def measure_quality(harness: Harness, original: Original, samples: list[list[int]]) -> Quality:
    return compare(harness, predictions(original, samples, False, silent))


def predictions(original: Original, samples: Samples, batched: bool, progress: Progress) -> list[Prediction]:
    batches = counting(in_batches(samples, batched), "Running the original on the samples", progress)
    every = (zip(ids.tolist(), on_disk(torch.from_numpy(original.logits(ids.numpy()))), strict=True) for ids in batches)
    return [prediction for batch in every for prediction in batch]


def compare(harness: Harness, originals: Iterable[Prediction]) -> Quality:
    """KL is the mean over positions of the divergence of the file's next-token distribution from the original's."""
    kl, agreed, surprise, original_surprise = [], [], [], []
    for ids, expected in originals:
        for start, logits in _file_logits(harness, ids):
            wanted, found = (
                expected[start : start + len(logits)].log_softmax(-1),
                torch.from_numpy(logits).log_softmax(-1),
            )
            kl.append(kl_by_position(found, wanted))
            agreed.append(wanted.argmax(-1) == found.argmax(-1))
            following = torch.tensor(ids[start + 1 : start + 1 + len(logits)], dtype=torch.int64)[:, None]
            surprise.append(-found[: len(following)].gather(1, following))
            original_surprise.append(-wanted[: len(following)].gather(1, following))

    def mean(parts: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(parts).double().mean().nan_to_num(_WORST, _WORST).clamp(0, _WORST)

    return Quality(
        kl=float(mean(kl)),
        top1_agreement=float(mean(agreed)),
        perplexity=float(mean(surprise).exp()),
        original_perplexity=float(mean(original_surprise).exp()),
        tokens=sum(map(len, kl)),
    )


_WORST = 99.0  # Stands for NaN and infinity, which JSON cannot hold.


def _file_logits(harness: Harness, ids: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    sequences = harness.open_cache()
    row = sequences.add()
    stepped = max(len(ids) - _STEPS, 1)
    cuts = [*range(0, stepped, 128), *range(stepped, len(ids))] if harness.manifest.cached else [0]
    for start, stop in pairwise([*cuts, len(ids)]):
        yield start, sequences.extend([row], [ids[start:stop]], 0)[0]


def greedy_agreement(harness: Harness, original: Original, prompt: list[int], steps: int) -> tuple[int, int]:
    """For how many tokens the file's greedy text is the original's, and out of how many."""
    steps = min(steps, harness.manifest.context_length - len(prompt))
    sequences = harness.open_cache()
    row, ids = sequences.add(), list(prompt)
    for _ in range(steps):
        ids.append(int(sequences.extend([row], [ids[len(row.tokens) :]])[0][-1].argmax()))
    if harness.manifest.findings.incremental:
        wanted = original.logits([ids])[0, len(prompt) - 1 : -1].argmax(-1).tolist()
    else:
        wanted = [int(original.logits([ids[:end]])[0, -1].argmax()) for end in range(len(prompt), len(ids))]
    return next((step for step in range(steps) if wanted[step] != ids[len(prompt) + step]), steps), steps
