"""The files that the engines run, made once and kept in the work folder with what making them cost."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

_RESAVE = (
    "import sys, transformers;"
    "transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])"
)


@dataclass(frozen=True)
class Entry:
    model: str
    engine: str
    precision: str

    @property
    def name(self) -> str:
        return f"{self.model.rpartition('/')[2]}-{self.engine}-{self.precision}".replace(" ", "-")


class Artifacts:
    def __init__(self, work: Path, llama_cpp: Path | None) -> None:
        self.work = work
        self._llama_cpp = llama_cpp
        work.mkdir(parents=True, exist_ok=True)

    def source(self, model: str) -> Path:
        return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"]))

    def path(self, entry: Entry) -> Path:
        if entry.engine.startswith("torch"):
            return self.source(entry.model)
        path = self.work / (entry.name + {"kvport": ".onnx", "genai": "", "llama.cpp": ".gguf"}[entry.engine])
        if not self._record(entry).exists():
            print(f"Making {path}", file=sys.stderr)
            self._record(entry).write_text(json.dumps(_measured(self._command(entry, path))), encoding="utf-8")
        return path

    def cost(self, entry: Entry) -> dict[str, float]:
        """The file's size, and the seconds and peak memory of making it."""
        path = self.path(entry)
        if entry.engine.startswith("torch"):
            return {}
        files = list(path.glob("model.onnx*")) if path.is_dir() else [path]
        made = json.loads(self._record(entry).read_text(encoding="utf-8"))
        return {"mib": sum(file.stat().st_size for file in files) / 2**20, **made}

    def _resaved(self, model: str) -> Path:
        """Without the mask buffers of old checkpoints, at which llama.cpp's converter stops."""
        folder = self.work / f"{model.rpartition('/')[2]}-resaved"
        shutil.copytree(self.source(model), folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
        _measured(["-c", _RESAVE, self.source(model), folder])
        return folder

    def _record(self, entry: Entry) -> Path:
        return self.work / f"{entry.name}.made.json"

    def _command(self, entry: Entry, path: Path) -> list[object]:
        source = self.source(entry.model)
        if entry.engine == "kvport":
            return ["-m", "kvport", "export", source, path, "--precision", entry.precision]
        if entry.engine == "genai":
            flags = ["-i", source, "-o", path, "-p", entry.precision, "-e", "cpu", "-c", self.work / "genai-cache"]
            return ["-m", "onnxruntime_genai.models.builder", *flags]
        if entry.precision == "F32":
            assert self._llama_cpp
            return [
                self._llama_cpp / "convert_hf_to_gguf.py",
                self._resaved(entry.model),
                "--outfile",
                path,
                "--outtype",
                "f32",
            ]
        whole = self.path(Entry(entry.model, entry.engine, "F32"))
        return [__file__, whole, path, entry.precision]


def _measured(arguments: list[object]) -> dict[str, float]:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert process.stdout
    output = process.stdout.read().decode(errors="replace")
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed:\n{output[-2000:]}")
    return {"make_seconds": time.perf_counter() - started, "make_peak_mib": usage.ru_maxrss / 1024}


def _quantize_gguf(source: str, target: str, kind: str) -> None:
    import llama_cpp

    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    sys.exit(llama_cpp.llama_model_quantize(source.encode(), target.encode(), parameters))


if __name__ == "__main__":
    _quantize_gguf(*sys.argv[1:])
