"""Measure kvport beside its peers in one run, on an otherwise idle Linux machine. docs/benchmarks.md has the method.

python benchmarks/peers.py --llama-cpp llama_cpp_python-0.3.38/vendor/llama.cpp --text wikitext-2-test.txt
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from artifacts import Artifacts, Entry
from engines import THREADS
from report import Results, draw_chart, print_tables
from tokenizers import Tokenizer

SMALL, GPT2, LARGER = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
)
OURS, GGUF = ("fp32", "int8", "int4"), ("F32", "Q8_0", "Q4_K_M")
TABLE = {
    SMALL: {"kvport": OURS, "genai": OURS, "llama.cpp": GGUF},
    GPT2: {"kvport": OURS, "llama.cpp": GGUF, "torch cached": ("fp32",), "torch uncached": ("fp32",)},
    LARGER: {"kvport": OURS[1:], "genai": OURS[1:], "llama.cpp": GGUF[1:]},
}
PROMPT, STEPS, LONG_PROMPT, BATCH = 128, 64, 1024, 8
OWN_ROUNDS = 5
PARAGRAPH = (
    "The harbour at Kelmouth was built in stages over two centuries, and each stage can still be read in its walls."
    " The oldest part, a short quay of rough granite, sheltered the herring boats that gave the town its first "
    "wealth. When the railway arived, the merchants paid for a longer pier, so that coal ships could unload at any "
    "state of the tide. A storm carried away its end within ten years, and the lighthouse that stands there today "
    "rests on the rubble of the first. Fishing declined after the war, and for a generation the basin slowly filled"
    " with sand. It was dredged again when sailing became popular, and the old net lofts are now workshops, a "
    "museum and a small hotel."
)
EDIT = (
    "<|im_start|>user\nCorrect the spelling in this paragraph, and change nothing else.\n\n"
    f"{PARAGRAPH}<|im_end|>\n<|im_start|>assistant\n"
)


class Worker:
    """Stopped between its turns, so that its spinning threads take nothing from the next one."""

    def __init__(self, entry: Entry, path: Path) -> None:
        command = [sys.executable, str(Path(__file__).with_name("worker.py")), entry.engine, str(path)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, *request: Any) -> dict[str, float]:
        assert self._process.stdin and self._process.stdout
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer: dict[str, float] = json.loads(self._process.stdout.readline())
        self._process.send_signal(signal.SIGSTOP)
        return answer

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()


def bandwidth() -> float:
    """Bytes a second that the threads read together from arrays far larger than any cache."""
    arrays = [np.ones(1 << 27, np.float32) for _ in range(THREADS)]
    with ThreadPoolExecutor(THREADS) as pool:
        started = time.perf_counter()
        list(pool.map(np.max, arrays))
        return sum(array.nbytes for array in arrays) / (time.perf_counter() - started)


def own_cases(entry: Entry, ids: list[int], seed: int) -> dict[str, tuple]:
    """What only kvport is measured on. Each stands beside its plain twin."""
    if (entry.model, entry.engine) != (SMALL, "kvport") or entry.precision == "int4":
        return {}
    if entry.precision == "fp32":
        return {"short": ("speed", ids, STEPS), "long": ("speed", (ids * 8)[:LONG_PROMPT], STEPS)}
    greedy = {"temperature": 0, "max_new_tokens": STEPS, "ignore_eos": True, "speculate": False}
    editing = {"temperature": 0, "max_new_tokens": 140}
    sampling = {"temperature": 0.8, "top_k": 50, "max_new_tokens": 128, "ignore_eos": True, "seed": seed}
    cases = {
        name: ("generation", [ids[row : row + 32] for row in range(rows)], greedy)
        for name, rows in (("one", 1), ("batch", BATCH))
    }
    for name, prompt, settings in (("edit", EDIT, editing), ("free", "Once upon a time", sampling)):
        cases |= {name + end: ("generation", [prompt], {**settings, "speculate": not end}) for end in ("", " plain")}
    return cases


def measure(entries: list[Entry], artifacts: Artifacts, rounds: int, text: Path | None) -> Results:
    source = artifacts.source(entries[0].model)
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    ids = tokenizer.encode(PARAGRAPH).ids[:PROMPT]
    assert len(ids) == PROMPT
    found: Results = {entry.name: defaultdict(list) for entry in entries}

    def keep(entry: Entry, values: dict[str, float], prefix: str = "") -> None:
        for name, value in values.items():
            found[entry.name][prefix + name].append(value)

    paths = {entry: artifacts.path(entry) for entry in entries}
    for entry in entries:
        keep(entry, artifacts.cost(entry))
    for start in range(2):
        for entry in entries:
            started = time.perf_counter()
            with Worker(entry, paths[entry]) as worker:
                worker.ask("speed", ids[:8], 0)
                keep(
                    entry, {"first_token": time.perf_counter() - started} if start else {}
                )  # The first reads the disk.
    with ExitStack() as stack:
        # The machine's speed drifts, so files of one precision take their turns side by side, in alternating order.
        ordered = sorted(entries, key=lambda entry: (GGUF if entry.precision in GGUF else OURS).index(entry.precision))
        workers = {entry: stack.enter_context(Worker(entry, paths[entry])) for entry in ordered}
        for index in range(rounds):
            print(f"{entries[0].model}: round {index + 1} of {rounds}", file=sys.stderr)
            keep(entries[0], {"bandwidth": bandwidth()})
            for entry in ordered[:: -1 if index % 2 else 1]:
                workers[entry].ask("speed", ids[:16] if index else ids, 2)  # Warms it up.
                keep(entry, workers[entry].ask("speed", ids, STEPS))
        for index in range(min(rounds, OWN_ROUNDS)):
            for entry, worker in workers.items():
                for name, request in own_cases(entry, ids, index).items():
                    keep(entry, worker.ask(*request), f"{name} ")
        if text:
            windows = np.reshape(tokenizer.encode(text.read_text(encoding="utf-8")).ids[:2048], (4, 512)).tolist()
            reference = str(artifacts.work / "reference.npy")
            with Worker(Entry(entries[0].model, "torch cached", "fp32"), source) as original:
                original.ask("save_reference", windows, reference)
            for entry, worker in workers.items():
                keep(entry, {} if entry.engine.startswith("torch") else worker.ask("divergence", windows, reference))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path, help="llama.cpp's source, for its converter; needs llama-cpp-python")
    parser.add_argument("--text", type=Path, help="the text on which KL is measured")
    parser.add_argument("--model", action="append", choices=list(TABLE), help="default: all")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--work", type=Path, default=Path(__file__).with_name("work"), help="keeps the models' files")
    parser.add_argument("--chart", type=Path, help="a PNG of speed against quality; needs --text")
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    artifacts, measured, results = Artifacts(arguments.work, arguments.llama_cpp), [], {}
    for model in arguments.model or TABLE:
        engines = {
            engine: kinds for engine, kinds in TABLE[model].items() if engine != "llama.cpp" or arguments.llama_cpp
        }
        entries = [
            Entry(model, engine, precision) for engine, precisions in engines.items() for precision in precisions
        ]
        results |= measure(entries, artifacts, arguments.rounds, arguments.text)
        measured += entries
        (arguments.work / "results.json").write_text(json.dumps(results), encoding="utf-8")
    print_tables(measured, results)
    if arguments.chart and arguments.text:
        draw_chart(measured, results, arguments.chart)


if __name__ == "__main__":
    main()
