"""Export a tiny file for each kind of state and each precision, and record beside it what this CPU computes.

    python platforms/files.py FOLDER [--cuda | NAME...]

Without names it makes the files for a CPU. A file that is there already is kept. `parity.py` reads the results.
"""

import runpy
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kvport_exporter import export
from parity import record

VOCABULARY, WIDTH = 256, 64
CONTEXT = 320  # A KV cache first grows at 256 tokens.


class Mixed(nn.Module):
    """A language model of one layer, whose subclasses say how positions are mixed."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.lstm, self.cell = nn.LSTM(WIDTH, WIDTH, batch_first=True), nn.GRUCell(WIDTH, WIDTH)
        self.conv, self.project = nn.Conv1d(WIDTH, WIDTH, 4, groups=WIDTH), nn.Linear(WIDTH, 3 * WIDTH + 4)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.mix(self.embed(ids)))

    def mix(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class Lstm(Mixed):
    def mix(self, x: Tensor) -> Tensor:
        return self.lstm(x)[0]


class CellLoop(Mixed):
    """Becomes a `Scan`."""

    def mix(self, x: Tensor) -> Tensor:
        states = [torch.zeros_like(x[:, 0])]
        for position in range(x.shape[1]):
            states.append(self.cell(x[:, position], states[-1]))
        return torch.stack(states[1:], 1)


class Convolution(Mixed):
    def mix(self, x: Tensor) -> Tensor:
        return F.silu(self.conv(F.pad(x.mT, (3, 0)))).mT


class DeltaRule(Mixed):
    """Becomes `LinearAttention`."""

    def mix(self, x: Tensor) -> Tensor:
        projected = self.project(x)
        q, k, v = projected[..., :-4].unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        rate, decay = projected[..., -4:].sigmoid().unflatten(-1, (2, 2)).permute(2, 0, 3, 1)
        k, memory, outputs = F.normalize(k, dim=-1), x.new_zeros(len(x), 2, WIDTH // 2, WIDTH // 2), []
        for t in range(x.shape[1]):
            memory = memory * decay[:, :, t, None, None]
            error = v[:, :, t, None] - k[:, :, t, None] @ memory
            memory = memory + rate[:, :, t, None, None] * k[:, :, t, :, None] * error
            outputs.append(q[:, :, t, None] @ memory)
        return torch.cat(outputs, 2).transpose(1, 2).flatten(2)


class RunningSum(Mixed):
    """Its state is float64."""

    def mix(self, x: Tensor) -> Tensor:
        return x + x.double().cumsum(1).sin().float()


def transformer(kind: str, dtype: torch.dtype = torch.float32, **settings: Any) -> nn.Module:
    """Build a transformers model with random weights, which are exact in `dtype`."""
    tiny_model = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "tiny_transformers.py"))["tiny_model"]
    model = tiny_model(kind, CONTEXT, vocab_size=VOCABULARY, **settings)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype).float()
    return model


llama = partial(transformer, "llama", intermediate_size=128, num_hidden_layers=1)
llama_16_bits = partial(llama, dtype=torch.bfloat16, tie_word_embeddings=True)
sliding_window = partial(transformer, "mistral", intermediate_size=128, num_hidden_layers=1)
mixture = partial(
    transformer, "mixtral", hidden_size=128, intermediate_size=128, num_hidden_layers=1, sliding_window=None
)
sinks = partial(transformer, "gpt_oss", intermediate_size=64)
mamba2 = partial(transformer, "mamba2", num_hidden_layers=1)
gated_delta = partial(transformer, "qwen3_5_text", linear_key_head_dim=64, linear_value_head_dim=64)
alibi = partial(transformer, "bloom", num_hidden_layers=1)
short_convolution = partial(transformer, "lfm2")

# Rounding random weights costs far more KL than rounding trained ones, and quality is not what these files test.
INT8, INT4 = ({"precision": precision, "calibration": "none", "max_kl": 10} for precision in ("int8", "int4"))
CUDA = {"device": "cuda"}

FILES: dict[str, tuple[Callable[[], nn.Module], dict[str, Any]]] = {
    "llama-fp32": (llama, {}),
    "llama-bf16": (llama_16_bits, {}),
    "llama-int4": (llama, INT4),
    "llama-int8-cache-int8": (llama, {**INT8, "kv_cache": "int8"}),
    "llama-standard-ops": (llama, {"standard_ops": True}),
    "llama-no-cache": (llama, {"cache": "none"}),
    "sliding-window": (sliding_window, {}),
    "sliding-window-cache-int8": (sliding_window, {"kv_cache": "int8", "max_kl": 10}),
    "mixture-int4": (mixture, INT4),
    "convolution": (Convolution, {}),
    "lstm": (Lstm, {}),
    "cell-loop": (CellLoop, {}),
    "delta-rule": (DeltaRule, {}),
    "running-sum": (RunningSum, {}),
    "llama-cuda-fp32": (llama, {**CUDA, "precision": "fp32"}),
    "llama-cuda-fp16": (llama, CUDA),
    "llama-cuda-int8": (llama, CUDA | INT8),
    "llama-cuda-int4": (llama, CUDA | INT4),
    "mixture-cuda-fp16": (mixture, CUDA),
    "mixture-cuda-int4": (mixture, CUDA | INT4),
    "sinks-cuda": (sinks, CUDA),
    "alibi-cuda": (alibi, CUDA),
    "mamba2-cuda": (mamba2, CUDA),
    "gated-delta-cuda": (gated_delta, CUDA),
    "convolution-cuda": (short_convolution, CUDA),
    "lstm-cuda": (Lstm, CUDA),
}
"""For each name, what builds the model, and the options of its export."""
FOR_CUDA = [name for name, (_, options) in FILES.items() if options.get("device") == "cuda"]
FOR_CPU = [name for name in FILES if name not in FOR_CUDA]


def export_missing(folder: Path, names: Iterable[str]) -> list[Path]:
    """Export and record those of the named files that the folder lacks, and return the paths of all of them."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{name}.onnx" for name in names]
    for path in paths:
        if not path.exists():
            build, options = FILES[path.stem]
            torch.manual_seed(0)
            report = export(build().eval(), path, tokenizer="bytes", context=CONTEXT, threads=1, **options)
            kinds = sorted({f"{state.kind} {state.dtype}" for state in report.states})
            print(f"{path.name}: {', '.join(kinds) or 'no state'}", flush=True)
            record(path)
        elif not path.with_suffix(".npz").exists():
            record(path)
    return paths


if __name__ == "__main__":
    export_missing(Path(sys.argv[1]), FOR_CUDA if sys.argv[2:] == ["--cuda"] else sys.argv[2:] or FOR_CPU)
