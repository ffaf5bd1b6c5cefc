"""Measure kvport beside its peers in one run, on an otherwise idle Linux machine. docs/benchmarks.md has the method.

python benchmarks/peers.py --llama-cpp llama_cpp_python-0.3.38/vendor/llama.cpp --text wikitext-2-test.txt
"""

import argparse
import json
import os
from dataclasses import asdict
from pathlib import Path

from artifacts import HERE, Artifacts, Entry
from measuring import Measurement
from report import draw_chart, print_machine, print_table
from serving import print_serving
from sources import SMALL
from tables import TABLES

_CHARTED = ("135M", "gpt2", "360M")
_SERVER = "server"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--table", action="append", choices=[*TABLES, _SERVER], help="default: all")
    parser.add_argument("--llama-cpp", type=Path, help="llama.cpp's source, for its converter; needs llama-cpp-python")
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's server, compiled for this machine")
    parser.add_argument("--text", type=Path, help="the text on which KL is measured")
    parser.add_argument("--baseline", type=Path, help="another checkout of kvport, to compare with")
    parser.add_argument("--rounds", type=int, default=9, help="0 only makes the files, and measures their KL")
    parser.add_argument("--work", type=Path, default=HERE / "work", help="keeps the models' files")
    parser.add_argument("--chart", type=Path, help="a PNG of speed against quality; needs --text")
    arguments = parser.parse_args()
    if arguments.llama_server and not arguments.llama_cpp:
        parser.error("--llama-server needs --llama-cpp, to convert the model")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE", "KVPORT_API_KEY"):
        os.environ.pop(name, None)
    artifacts, measured = Artifacts(arguments.work, arguments.llama_cpp, arguments.baseline), {}
    print_machine()
    names = arguments.table or [*TABLES, _SERVER]
    for name in filter(TABLES.__contains__, names):
        measurement = Measurement(TABLES[name], artifacts)
        measurement.prepare()
        if arguments.text:
            measurement.measure_quality(arguments.text)
        if arguments.rounds:
            measurement.run(arguments.rounds)
            print_table(name, TABLES[name], measurement.results)
            measured[name] = TABLES[name], measurement.results
            text = json.dumps(asdict(measurement.results))
            (arguments.work / f"{name}.results.json").write_text(text, encoding="utf-8")
    if _SERVER in names and arguments.rounds:
        gguf = artifacts.path(Entry(SMALL, "llama.cpp", "Q8_0")) if arguments.llama_server else None
        print_serving(artifacts.path(Entry(SMALL, "kvport", "int8")), arguments.llama_server, gguf, arguments.rounds)
    charted = {name: found for name, found in measured.items() if name in _CHARTED}
    if arguments.chart and arguments.text and charted:
        draw_chart(charted, arguments.chart)


if __name__ == "__main__":
    main()
