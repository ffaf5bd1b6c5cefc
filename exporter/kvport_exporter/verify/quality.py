"""Measures how far a file's predictions lie from the original's, on text."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from kvport.format.manifest import Quality
from kvport.harness import Harness
from kvport_common.mapped import on_disk
from kvport_exporter.capture.reference.agreement import kl_by_position
from kvport_exporter.capture.reference.original import Original
from kvport_exporter.progress import Progress, counting, silent
from kvport_exporter.verify.samples import Samples, in_batches

Prediction = tuple[list[int], np.ndarray]
"""A sample, and the original's logits for it."""

WORST = 99.0
"""The largest KL or cross-entropy that is recorded. It stands for NaN and infinity, which JSON cannot hold."""
_DECODE_STEPS = 4  # Each sample ends token by token, as decoding takes other kernels than prefill.
_PREFILL_CHUNK = 128
_LOGITS_AT_ONCE = 1 << 18  # They stay in the processor's cache from one op to the next.


def measure_quality(harness: Harness, original: Original, samples: Samples) -> Quality:
    """Run the original and the file on the samples, and compare their predictions."""
    return compare(harness, predictions(original, samples, False, silent))


def predictions(original: Original, samples: Samples, batched: bool, progress: Progress) -> list[Prediction]:
    """Run the original on the samples. Its logits are kept on disk, as several files may be compared with them."""
    found: list[Prediction] = []
    for ids in counting(in_batches(samples, batched), "Running the original on the samples", progress):
        logits = on_disk(torch.from_numpy(original.logits(ids.numpy())))
        found += zip(ids.tolist(), logits.numpy(), strict=True)
    return found


def compare(harness: Harness, originals: Iterable[Prediction]) -> Quality:
    """Measure the file's mean KL divergence from the original's predictions, top-1 agreement and both perplexities."""
    kl, agreed, loss, original_loss = [], [], [], []
    for ids, expected in originals:
        targets = torch.tensor(ids[1:], dtype=torch.int64)[:, None]  # Those that are still to come.
        for start, logits in _file_logits(harness, ids):
            wanted_logits = expected[start : start + len(logits)]
            agreed.append(torch.from_numpy(logits.argmax(-1) == wanted_logits.argmax(-1)))
            for found, wanted in zip(log_probabilities(logits), log_probabilities(wanted_logits), strict=True):
                following, targets = targets[: len(found)], targets[len(found) :]
                kl.append(kl_by_position(found, wanted))
                loss.append(-found[: len(following)].gather(1, following))
                original_loss.append(-wanted[: len(following)].gather(1, following))

    def mean(parts: list[Tensor]) -> Tensor:
        return torch.cat(parts).double().mean().nan_to_num(WORST, WORST).clamp(0, WORST)

    return Quality(
        kl=float(mean(kl)),
        top1_agreement=float(mean(agreed)),
        perplexity=float(mean(loss).exp()),
        original_perplexity=float(mean(original_loss).exp()),
        tokens=sum(map(len, kl)),
    )


def log_probabilities(logits: np.ndarray) -> Iterator[Tensor]:
    """Yield the log-softmax of logits [positions, vocabulary], a few positions at a time."""
    for rows in torch.from_numpy(logits).split(max(_LOGITS_AT_ONCE // logits.shape[1], 1)):
        yield rows.log_softmax(-1)


def _file_logits(harness: Harness, ids: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Prefill a sample and decode its end. Yields each pass's first position and logits."""
    cache = harness.open_cache()
    slot = cache.add()
    prefilled = max(len(ids) - _DECODE_STEPS, 1)
    starts = [*range(0, prefilled, _PREFILL_CHUNK), *range(prefilled, len(ids))] if harness.manifest.cached else [0]
    for start, stop in pairwise([*starts, len(ids)]):
        yield start, cache.extend([slot], [ids[start:stop]], 0)[0]


def greedy_agreement(harness: Harness, original: Original, prompt: list[int], steps: int) -> tuple[int, int]:
    """Decode greedily with the file. Returns for how many tokens the original agrees, and out of how many."""
    steps = min(steps, harness.manifest.context_length - len(prompt))
    cache = harness.open_cache()
    slot, ids = cache.add(), list(prompt)
    for _ in range(steps):
        ids.append(int(cache.extend([slot], [ids[len(slot.tokens) :]])[0][-1].argmax()))
    if harness.manifest.findings.incremental:
        wanted = original.logits([ids])[0, len(prompt) - 1 : -1].argmax(-1).tolist()
    else:
        wanted = [int(original.logits([ids[:end]])[0, -1].argmax()) for end in range(len(prompt), len(ids))]
    return next((step for step in range(steps) if wanted[step] != ids[len(prompt) + step]), steps), steps
