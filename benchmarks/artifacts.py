"""The files that the engines run, made once and kept in the work folder with what making them cost."""

import configparser
import json
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from memory import unbacked_mib
from sources import GPT2, LSTM, WITH_VISION, downloaded

HERE = Path(__file__).parent
BASELINE = "baseline"
"""The engine that is another checkout of kvport."""
NO_KERNELS = "kvport without its kernels"
_SUFFIXES = {"kvport": ".onnx", BASELINE: ".onnx", "genai": "", "llama.cpp": ".gguf"}
_MEMORY_INTERVAL = 0.02  # Seconds.


@dataclass(frozen=True)
class Entry:
    """A file, and the engine that runs it."""

    model: str
    engine: str
    precision: str
    flags: str = ""
    """More flags of `kvport export`."""
    draft: "Entry | None" = None

    @property
    def file_name(self) -> str:
        words = [self.model.rpartition("/")[2], self.engine, self.precision, *self.flags.replace("--", "").split()]
        return "-".join(words).replace(" ", "-")

    @property
    def label(self) -> str:
        draft = f"with {self.draft.model.rpartition('/')[2]} {self.draft.precision} as its draft" if self.draft else ""
        return " ".join(filter(None, [self.engine, self.precision, self.flags, draft]))

    @property
    def name(self) -> str:
        return f"{self.model.rpartition('/')[2]}, {self.label}"


class Failed(Exception):
    """An engine cannot convert, load or run a model."""


class Artifacts:
    def __init__(self, work: Path, llama_cpp: Path | None, baseline: Path | None) -> None:
        self.work = work
        self._llama_cpp = llama_cpp
        self._baseline = baseline
        work.mkdir(parents=True, exist_ok=True)

    def offers(self, entry: Entry) -> bool:
        return {"llama.cpp": self._llama_cpp, BASELINE: self._baseline}.get(entry.engine, True) is not None

    def environment(self, entry: Entry) -> dict[str, str]:
        if entry.engine == NO_KERNELS:
            return {**os.environ, "KVPORT_KERNELS": "off"}
        if entry.engine != BASELINE:
            return dict(os.environ)
        assert self._baseline
        folders = [self._baseline.resolve() / name for name in ("common", "runtime", "models", "exporter", "cli")]
        folders.append(self._entry_points_of(self._baseline))
        return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}

    def _entry_points_of(self, checkout: Path) -> Path:
        """Declare a checkout's entry points in a folder for PYTHONPATH. Earlier releases find `export` through them."""
        project = tomllib.loads((checkout / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        declared = configparser.ConfigParser()
        declared.read_dict(project.get("entry-points", {}))
        metadata = self.work.resolve() / "baseline-metadata" / "baseline-0.dist-info"
        metadata.mkdir(parents=True, exist_ok=True)
        (metadata / "METADATA").write_text("Name: baseline\nVersion: 0\n", encoding="utf-8")
        with (metadata / "entry_points.txt").open("w", encoding="utf-8") as stream:
            declared.write(stream)
        return metadata.parent

    def source(self, model: str) -> Path:
        return downloaded(model) if "/" in model else self._built(model)

    def _built(self, model: str) -> Path:
        folder = self.work / model.rpartition("/")[2]
        self._made(folder.name, [HERE / "sources.py", model, folder], dict(os.environ))
        return folder

    def path(self, entry: Entry) -> Path:
        if entry.engine.startswith("torch"):
            return self.source(entry.model)
        entry = replace(entry, engine="kvport") if entry.engine in ("unchecked", NO_KERNELS) else entry
        path = self.work / (entry.file_name + _SUFFIXES[entry.engine])
        if not self._record(entry.file_name).exists():
            self._made(entry.file_name, self._command(entry, path), self.environment(entry))
        return path

    def cost(self, entry: Entry) -> dict[str, float]:
        """The file's size, and the seconds and peak memory of making it."""
        path = self.path(entry)
        if entry.engine not in _SUFFIXES:
            return {}
        files = path.glob("model.onnx*") if path.is_dir() else self.work.glob(f"{path.name}*")
        made = {} if entry.engine == "llama.cpp" else self._read(entry.file_name)  # Theirs is only the last step.
        return {"mib": sum(file.stat().st_size for file in files) / 2**20, **made}

    def time_making(self, entry: Entry) -> float:
        """Make the file again, and return the seconds that this took."""
        self._record(entry.file_name).unlink(missing_ok=True)
        return self.cost(entry)["make_seconds"]

    def _record(self, name: str) -> Path:
        return self.work / f"{name}.made.json"

    def _read(self, name: str) -> dict[str, Any]:
        return json.loads(self._record(name).read_text(encoding="utf-8"))

    def _made(self, name: str, command: list[object], environment: dict[str, str]) -> None:
        if not self._record(name).exists():
            print(f"Making {name}", file=sys.stderr)
            self._record(name).write_text(json.dumps(_measured(command, environment)), encoding="utf-8")

    def _command(self, entry: Entry, path: Path) -> list[object]:
        source = self.source(entry.model)
        if entry.engine in ("kvport", BASELINE):
            own_code = [source / "model.pt", "--model", f"{HERE / 'lstm.py'}:WordModel", "--context", 8192]
            given = own_code if entry.model == LSTM else [source]
            return ["-m", "kvport", "export", *given, path, "--precision", entry.precision, *entry.flags.split()]
        if entry.engine == "genai":
            source = self.source(entry.model + WITH_VISION) if entry.model.startswith("Qwen") else source
            flags = ["-i", source, "-o", path, "-p", entry.precision, "-e", "cpu", "-c", self.work / "genai-cache"]
            return ["-m", "onnxruntime_genai.models.builder", *flags]
        whole = "F32" if entry.model == GPT2 else "BF16"
        if entry.precision != whole:
            return [__file__, self.path(Entry(entry.model, entry.engine, whole)), path, entry.precision]
        assert self._llama_cpp
        source = self._built(GPT2) if entry.model == GPT2 else source
        flags = ["--outfile", path, "--outtype", whole.lower()]
        flags += ["--no-mtp"] if entry.model.startswith("Qwen") else []
        return [self._llama_cpp / "convert_hf_to_gguf.py", source, *flags]


def _measured(arguments: list[object], environment: dict[str, str]) -> dict[str, float]:
    started, peak = time.perf_counter(), 0.0
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        while process.poll() is None:
            with suppress(OSError):
                peak = max(peak, unbacked_mib(process.pid))
            time.sleep(_MEMORY_INTERVAL)
        output.seek(0)
        if process.returncode:
            raise Failed(f"exit status {process.returncode}: {output.read().strip()[-2000:]}")
    return {"make_seconds": time.perf_counter() - started, "make_peak_mib": peak}


def _quantize_gguf(source: str, target: str, kind: str) -> None:
    import llama_cpp

    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    sys.exit(llama_cpp.llama_model_quantize(source.encode(), target.encode(), parameters))


if __name__ == "__main__":
    _quantize_gguf(*sys.argv[1:])
