"""Export a tiny random model of each recurrent or hybrid transformers type at a long context, and compare it.

python benchmarks/state_types.py [TYPE ...]
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch

import kvport
from kvport_exporter import export

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from tiny_transformers import STATEFUL, VOCABULARY, tiny_model

CONTEXT, TOKENS, TOLERANCE, SECONDS = 32_768, 1024, 1e-4, 120


def holds(kind: str, folder: Path) -> bool:
    original = tiny_model(kind, CONTEXT)
    original.save_pretrained(folder / "source")
    report = export(folder / "source", folder / "model.onnx", tokenizer="none", context=CONTEXT)
    ids = np.random.default_rng(0).integers(VOCABULARY, size=min(TOKENS, report.context_length))
    with torch.no_grad():
        expected = original(torch.tensor(ids)[None], use_cache=False).logits[0].numpy()
    error = np.abs(kvport.load(folder / "model.onnx").logits(ids.tolist()) - expected).max() / np.abs(expected).max()
    kinds = Counter(state.input.rpartition(".")[2] for state in report.states)
    states = ", ".join(f"{count} {name}" for name, count in kinds.items())
    print(f"| {kind} | {report.cache} | {report.context_length:,} | {states} | {error:.0e} | {report.seconds:.0f} |")
    print(*(f"  {note}\n" for note in [report.cache_reason, *report.notes] if note), sep="", end="", flush=True)
    is_cached = report.cache != "none" and report.context_length == CONTEXT and "input" not in kinds
    return is_cached and error <= TOLERANCE and report.seconds < SECONDS


def main(kinds: list[str]) -> None:
    print("| Type | Cache | Context | States | Error | Seconds |\n| --- | --- | --- | --- | --- | --- |")
    failed = []
    for kind in kinds:
        with tempfile.TemporaryDirectory() as folder:
            try:
                failed += [] if holds(kind, Path(folder)) else [kind]
            except kvport.KvportError as error:
                print(f"| {kind} | refused: {error} |")
                failed.append(kind)
    sys.exit(f"Short of the mark: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(sys.argv[1:] or list(STATEFUL))
