"""Measures a model's speed and memory at given prompt lengths, through the same code that generates text."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import TYPE_CHECKING

import numpy as np
import psutil

from kvport_common.errors import KvportError

if TYPE_CHECKING:
    from kvport.model import Model
    from kvport.text.generation import Result

LENGTHS = (128, 256, 512, 1024, 2048)
DECODE_STEPS = 32
_MEMORY_INTERVAL = 0.002  # Seconds.


@dataclass(frozen=True)
class Timing:
    """The measurements at one prompt length. The figures are None where `error` says why."""

    length: int
    tokens_per_second: float | None = None
    """The speed of the prefill."""
    latency_ms: float | None = None
    """The time from the start of the prefill to the first new token."""
    decode_tokens_per_second: float | None = None
    peak_memory_mb: float | None = None
    """The resident memory of the whole process. A GPU's is not counted."""
    error: str | None = None


def default_lengths(context_length: int) -> list[int]:
    """Return the usual prompt lengths that fit a context."""
    return [length for length in LENGTHS if length <= context_length] or [context_length]


def measure(model: Model, length: int, repeats: int = 3) -> Timing:
    """Time the prefill of `length` tokens and the decoding after it, as the medians of `repeats` runs.

    Memory is watched during a warm-up run, so that watching slows nothing.
    """
    if not 0 < length <= model.info.context_length:
        raise KvportError(f"The length {length:,} is outside this model's context, 1 to {model.info.context_length:,}.")
    if repeats < 1:
        raise KvportError(f"repeats cannot be {repeats}: it should be at least 1.")
    try:
        peak = _peak_bytes(lambda: _trial(model, length))
        latencies, speeds = zip(*(_trial(model, length) for _ in range(repeats)), strict=True)
    except MemoryError:
        return Timing(length, error="out of memory")
    latency = median(latencies)
    return Timing(length, length / latency, 1000 * latency, median(speeds) or None, peak / 1e6)


def _trial(model: Model, length: int) -> tuple[float, float]:
    """Return the prefill's seconds, and the tokens decoded per second. Decoding starts earlier if it would not fit."""
    context = model.info.context_length
    new = min(DECODE_STEPS + 1, max(1, context // 2))
    start = min(length, max(1, context - new))
    decoded = _generate(model, start, new)
    prefilled = decoded if start == length else _generate(model, length, 1)
    steps = len(decoded.token_ids) - 1
    speed = steps / (decoded.seconds - decoded.first_token_seconds) if steps > 0 else 0.0
    return prefilled.first_token_seconds, speed


def _generate(model: Model, length: int, new: int) -> Result:
    ids = np.random.default_rng(0).integers(model.info.vocab_size, size=length).tolist()
    return model.generate(ids, max_new_tokens=new, temperature=0, ignore_eos=True, stop=(), speculate=False)


def _peak_bytes(work: Callable[[], object]) -> int:
    """Do the work, and return the most resident memory that was seen meanwhile."""
    process, done = psutil.Process(), threading.Event()
    sizes = []

    def watch() -> None:
        while not done.wait(_MEMORY_INTERVAL):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return int(max([process.memory_info().rss, *sizes]))
