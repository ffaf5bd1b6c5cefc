"""Export models that are composed at random, and try every file on texts that take its model's rare paths.

python benchmarks/rare_paths.py FIRST_SEED END_SEED RESULTS.tsv

Each model adds a line to the file: its seed, the result, its CPU seconds, its context and its parts. Seeds that the
file already has are skipped, so a run can be continued, and several can share a file. The exit status is 1 if any file
was wrong, or any export crashed.
"""

import logging
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from rare_models import Rare, verdict

CPU_SECONDS = 30


class OutOfTime(BaseException):
    """Not an `Exception`, which the exporter would take for a failure of the model's code."""


class Bugs(logging.Handler):
    """Counts the bugs that an export steps down past, so that they do not pass for a slower file."""

    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += 1
        print(self.format(record), file=sys.stderr)


def stop(*_: object) -> None:
    raise OutOfTime


def try_model(seed: int, folder: Path) -> list[str]:
    model, start = Rare(seed), time.process_time()
    logger = logging.getLogger("kvport_exporter.errors")
    logger.setLevel(logging.INFO)
    logger.addHandler(bugs := Bugs())
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS, 1)  # It repeats, since Python drops what a finalizer raises.
    try:
        result = verdict(model, seed, folder / "model.onnx")
    except OutOfTime:
        result = "out of time"
    except Exception as error:
        result = f"crashed: {type(error).__name__}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        logger.removeHandler(bugs)
    result = f"crashed, and then {result}" if bugs.count else result
    seconds = time.process_time() - start
    return [str(seed), result, f"{seconds:.1f}", str(model.case.context), "; ".join(model.description)]


def read_results(path: Path) -> dict[int, str]:
    rows = [line.split("\t") for line in path.read_text(encoding="utf-8").splitlines()] if path.exists() else []
    return {int(seed): result for seed, result, *_ in rows}


def main(seeds: range, results: Path) -> None:
    signal.signal(signal.SIGPROF, stop)
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            if seed not in read_results(results):
                row = try_model(seed, Path(folder))
                with results.open("a", encoding="utf-8") as file:
                    print(*row, sep="\t", file=file)
    tally = Counter(result for seed, result in read_results(results).items() if seed in seeds)
    print("| Result | Models |\n| --- | --- |")
    for result, models in sorted(tally.items()):
        print(f"| {result} | {models} |")
    sys.exit(any(result.startswith(("wrong", "crashed")) for result in tally))


if __name__ == "__main__":
    main(range(int(sys.argv[1]), int(sys.argv[2])), Path(sys.argv[3]))
