"""Export a tiny random model of each recurrent or hybrid transformers type at a long context, and compare it.

python benchmarks/state_types.py [--wide] [TYPE ...]

With --wide, heads and states have the widths of published models.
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
WIDE = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_head_dim": 128}
WIDE |= {"mamba_d_state": 128, "state_size": 128, "ssm_state_size": 128, "embedding_dim": 1024}


def holds(kind: str, folder: Path, wide: bool) -> bool:
    widths = {name: size for name, size in WIDE.items() if wide and name in STATEFUL[kind]}
    widths |= {"hidden_size": widths["embedding_dim"]} if "embedding_dim" in widths else {}
    original = tiny_model(kind, CONTEXT, **widths)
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


def main(kinds: list[str], wide: bool) -> None:
    print("| Type | Cache | Context | States | Error | Seconds |\n| --- | --- | --- | --- | --- | --- |")
    failed = []
    for kind in kinds:
        with tempfile.TemporaryDirectory() as folder:
            try:
                failed += [] if holds(kind, Path(folder), wide) else [kind]
            except kvport.KvportError as error:
                print(f"| {kind} | refused: {error} |")
                failed.append(kind)
    sys.exit(f"Short of the mark: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main([word for word in sys.argv[1:] if word != "--wide"] or list(STATEFUL), "--wide" in sys.argv)
