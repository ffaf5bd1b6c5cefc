"""Check that this platform gives the logits and the text that `files.py` recorded on a CPU.

    python platforms/parity.py [--provider NAME] [--kernels] [--may-refuse] FILE_OR_FOLDER...

It needs only kvport's runtime. It prints a line for each file, and exits with 1 unless all of them pass.
"""

import argparse
import os
import platform
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import kvport
from kvport import kernels
from kvport.format.model_file import read_model_file
from kvport.harness import Cache, Harness, Slot, runtime_version

IDS = np.random.RandomState(0).randint(256, size=300).tolist()  # This generator's stream never changes.
PROMPT, NEW_TOKENS = "Once upon", 16
EXACT, ROUNDED = 1e-3, 3e-2
"""How far a logit may be off, as a share of the largest one: in float32, and where activations are rounded."""


def prefilled(cache: Cache, length: int) -> Slot:
    slot = cache.add()
    cache.extend([slot], [IDS[:length]])
    return slot


def decoded(cache: Cache, slots: list[Slot], steps: int) -> list[np.ndarray]:
    """Run decode steps for all slots together, and return every step's logits."""
    passes = [cache.extend(slots, [[IDS[len(slot.tokens)]] for slot in slots]) for _ in range(steps)]
    return [logits[-1] for batch in passes for logits in batch]


def prefill(cache: Cache) -> list[np.ndarray]:
    """A short prompt, and then a long one on its cache. Providers choose a kernel by the number of new tokens."""
    slot = cache.add()
    return [row for ids in (IDS[:9], IDS[9:90]) for row in cache.extend([slot], [ids], keep=0)[0]]


def decode(cache: Cache) -> list[np.ndarray]:
    return decoded(cache, [prefilled(cache, 3)], 6)


def batch(cache: Cache) -> list[np.ndarray]:
    """Sequences of different lengths. When the first ends, another takes its place in the buffers."""
    first, *others = slots = [prefilled(cache, length) for length in (7, 2, 12)]
    before = decoded(cache, slots, 3)
    cache.remove(first)
    return before + decoded(cache, others, 3)


def growth(cache: Cache) -> list[np.ndarray]:
    """Decode across the length at which a KV cache is moved to larger buffers."""
    return decoded(cache, [prefilled(cache, 254)], 4)


def restore(cache: Cache) -> list[np.ndarray]:
    slot = prefilled(cache, 6)
    snapshot = cache.save(slot)
    decoded(cache, [slot], 3)
    cache.restore(slot, snapshot, 6)
    return decoded(cache, [slot], 3)


TRIALS = (prefill, decode, batch, growth, restore)


def compute(path: Path, **placement: Any) -> dict[str, np.ndarray]:
    """Generate greedy text as a user would, self-test included, and then run each trial."""
    model = kvport.load(path, threads=1, **placement)
    result = model.generate(PROMPT, temperature=0, max_new_tokens=NEW_TOKENS, ignore_eos=True)
    harness = Harness(path, threads=1, **placement)
    logits = {trial.__name__: np.array(trial(harness.open_cache())) for trial in TRIALS}
    return {**logits, "tokens": np.array(result.token_ids), "text": np.array(result.text)}


def record(path: Path) -> None:
    """Save this CPU's results beside the file, with the logits from which each greedy token was chosen."""
    found, model = compute(path, device="cpu"), kvport.load(path, device="cpu", threads=1)
    choices = model.logits([*model.tokenizer.encode(PROMPT), *found["tokens"].tolist()])[-NEW_TOKENS - 1 : -1]
    is_exact = model.info.precision == "fp32" and all(state.dtype != "int8" for state in model.info.states)
    np.savez(path.with_suffix(".npz"), choices=choices, tolerance=EXACT if is_exact else ROUNDED, **found)


def compare(path: Path, **placement: Any) -> tuple[bool, str]:
    """Return whether the file computes here what was recorded, and a line that says how closely."""
    with np.load(path.with_suffix(".npz")) as stored:
        expected = dict(stored)
    found, tolerance = compute(path, **placement), float(expected["tolerance"])
    names = [trial.__name__ for trial in TRIALS]
    errors = {name: np.abs(found[name] - expected[name]).max() / np.abs(expected[name]).max() for name in names}
    text_agrees, text = _compare_text(found, expected, tolerance)
    passes = text_agrees and all(error <= tolerance for error in errors.values())
    return passes, ", ".join([*(f"{name} {error:.0e}" for name, error in errors.items()), text])


def _compare_text(found: dict[str, np.ndarray], expected: dict[str, np.ndarray], tolerance: float) -> tuple[bool, str]:
    """Greedy texts may part only where the two tokens' logits are within the tolerance of each other."""
    differing = np.flatnonzero(found["tokens"] != expected["tokens"])
    if not differing.size:
        return (True, "same text") if found["text"] == expected["text"] else (False, "same tokens but other text")
    first = differing[0]
    logits = expected["choices"][first]
    is_tie = logits.max() - logits[found["tokens"][first]] <= tolerance * np.abs(logits).max()
    return bool(is_tie), f"text parts at token {first}" + (", on a near tie" if is_tie else "")


def report(path: Path, label: str, may_refuse: bool, **placement: Any) -> bool:
    """Print one line for the file, and return whether it passes."""
    print(f"{label:36}", end="", flush=True)
    try:
        passes, details = compare(path, **placement)
    except kvport.KvportError as error:
        print(f"refused  {error}", flush=True)
        return may_refuse
    print(f"{'right' if passes else 'WRONG':9}{details}", flush=True)
    return passes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--provider", default="cpu")
    parser.add_argument("--kernels", action="store_true", help="require kvport's CPU kernels, and also run without")
    parser.add_argument("--may-refuse", action="store_true", help="pass a file that kvport refuses with a message")
    args = parser.parse_args()
    files = [file for path in args.paths for file in (sorted(path.glob("*.onnx")) if path.is_dir() else [path])]
    if not files:
        parser.error("There are no files. Make them with files.py.")
    print(
        f"{platform.system()} {platform.machine()}, Python {platform.python_version()}, "
        f"ONNX Runtime {runtime_version()} on {args.provider}, CPU kernels: {kernels.instruction_set()}"
    )
    if args.kernels and not kernels.instruction_set():
        parser.error("The CPU kernels did not load.")
    results = []
    for file in files:
        results.append(report(file, file.stem, args.may_refuse, provider=args.provider))
        if args.kernels and read_model_file(file).manifest.calls_own_kernels:
            with patch.dict(os.environ, {kernels.SWITCH: "off"}):
                results.append(report(file, "  without kernels", args.may_refuse, provider=args.provider))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
