"""One engine in a process of its own, so that its memory and threads are its own. A line of JSON in, and one out."""

import json
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from engines import ENGINES, Engine, Kvport
from memory import status_mib, unbacked_mib

_under_way: list[Iterator[int]] = []


def speed(engine: Engine, prompt: list[int], count: int) -> dict[str, float]:
    started = time.perf_counter()
    times = [time.perf_counter() for _ in engine.tokens(prompt, count + 1)]
    assert len(times) == count + 1
    rates = {"prompt": len(prompt) / (times[0] - started), "decode": count / max(times[-1] - times[0], 1e-9)}
    return {**rates, "peak_mib": status_mib("self", "VmHWM")}


def begin(engine: Engine, prompt: list[int], count: int) -> dict[str, float]:
    """Read a long prompt once. Each round then decodes on from there."""
    started = time.perf_counter()
    _under_way.append(engine.tokens(prompt, count + 1))
    next(_under_way[0])
    return {"prompt": len(prompt) / (time.perf_counter() - started)}


def go_on(engine: Engine, count: int) -> dict[str, float]:
    times = [time.perf_counter() for _ in islice(_under_way[0], count)]
    return {"decode": (count - 1) / (times[count - 1] - times[0])}


def batch_memory(engine: Kvport, prompts: list[list[int]], count: int) -> dict[str, float]:
    """What the process gains while the prompts run as one batch, and what their caches need."""
    settings = {"temperature": 0, "ignore_eos": True, "speculate": False}
    before = peak = unbacked_mib("self")
    for _ in engine.model.events(prompts, max_new_tokens=count, **settings):
        peak = max(peak, unbacked_mib("self"))
    needed = sum(engine.model.info.state_bytes(len(prompt) + count) for prompt in prompts)
    return {"gained_mib": peak - before, "needed_mib": needed / 2**20}


def generation(engine: Kvport, prompts: list[Any], settings: dict[str, Any]) -> dict[str, float]:
    """Tokens a second over all prompts, once the last of them has been read."""
    events = [(time.perf_counter(), event) for event in engine.model.events(prompts, **settings) if not event.result]
    first = {event.prompt_index: index for index, (_, event) in reversed(list(enumerate(events)))}
    decoding = events[max(first.values()) :]
    return {"decode": (len(decoding) - 1) / (decoding[-1][0] - decoding[0][0])}


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True, dtype=np.float64)).astype(np.float32)


def save_reference(engine: Engine, windows: list[list[int]], path: str) -> dict[str, float]:
    np.save(path, np.stack([log_probabilities(engine.logits(ids)) for ids in windows]))
    return {}


def divergence(engine: Engine, windows: list[list[int]], path: str) -> dict[str, float]:
    pairs = zip(np.load(path, mmap_mode="r"), windows, strict=True)
    each = [(np.exp(wanted) * (wanted - log_probabilities(engine.logits(ids)))).sum(-1) for wanted, ids in pairs]
    return {"kl": float(np.mean(each))}


def main() -> None:
    engine = ENGINES[sys.argv[1]](Path(sys.argv[2]), **json.loads(sys.argv[3]))
    every = speed, begin, go_on, batch_memory, generation, save_reference, divergence
    tasks: dict[str, Any] = {task.__name__: task for task in every}
    for line in sys.stdin:
        task, *arguments = json.loads(line)
        print(json.dumps(tasks[task](engine, *arguments)), flush=True)


if __name__ == "__main__":
    main()
