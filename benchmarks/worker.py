"""One engine in a process of its own, so that its memory and threads are its own. A line of JSON in, and one out."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from engines import ENGINES, Engine, Kvport


def speed(engine: Engine, prompt: list[int], count: int) -> dict[str, float]:
    started = time.perf_counter()
    times = [time.perf_counter() for _ in engine.tokens(prompt, count + 1)]
    assert len(times) == count + 1
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    rates = {"prompt": len(prompt) / (times[0] - started), "decode": count / max(times[-1] - times[0], 1e-9)}
    return {**rates, "peak_mib": int(status["VmHWM"].split()[0]) / 1024}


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
    engine = ENGINES[sys.argv[1]](Path(sys.argv[2]))
    tasks: dict[str, Any] = {task.__name__: task for task in (speed, generation, save_reference, divergence)}
    for line in sys.stdin:
        task, *arguments = json.loads(line)
        print(json.dumps(tasks[task](engine, *arguments)), flush=True)


if __name__ == "__main__":
    main()
