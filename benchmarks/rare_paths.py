"""Export random models that each have a rare path, and try every file on a text that takes it.

python benchmarks/rare_paths.py [COUNT [FIRST_SEED]]
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from rare_models import KINDS, verdict


def main(count: int = 300, first: int = 0) -> None:
    tally: Counter[tuple[str, str]] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, first + count):
            kind, result = KINDS[seed % len(KINDS)].__name__, verdict(seed, Path(folder) / "model.onnx")
            tally[kind, result] += 1
            print(seed, kind, result, file=sys.stderr, flush=True)
    print("| Rare path | Result | Models |\n| --- | --- | --- |")
    for (kind, result), models in sorted(tally.items()):
        print(f"| {kind} | {result} | {models} |")
    sys.exit(any(result.startswith("wrong") for _, result in tally))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
