"""Implements `kvport export`, which turns a source into a verified file."""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

from kvport_cli.extras import require
from kvport_cli.flags.shared import command, option
from kvport_cli.flags.source import script_options
from kvport_cli.output.progress import showing_progress
from kvport_cli.output.report import size_of, summary
from kvport_cli.output.terminal import as_json, write

_FILE: dict[str, Any] = {"type": click.Path(path_type=Path), "metavar": "FILE"}
_size = partial(option, section="Size and accuracy")
_target = partial(option, section="Where the file will run")


@command(
    "kvport export out/ckpt.pt model.onnx",
    "kvport export HuggingFaceTB/SmolLM2-135M-Instruct smol.onnx --precision int8",
    "kvport export ckpt.pt model.onnx --script train.py -- --n_layer=6",
    "kvport export ckpt.pt model.onnx --model model.py:GPT --tokenizer gpt2",
    "kvport export my-lora/ model.onnx --base-model HuggingFaceTB/SmolLM2-135M-Instruct",
)
@click.argument("source")
@click.argument("out", type=click.Path(path_type=Path))
@_size(
    "--precision",
    type=click.Choice(["fp32", "fp16", "int8", "int4"]),
    help="The type of the weights.  [default: fp32; fp16 for CUDA]",
)
@_size("--calibration", type=click.Choice(["auto", "none"]), help="none rounds to nearest: quicker, and less accurate.")
@_size("--calibration-text", **_FILE, help="Calibrate on this text, in place of the model's own samples.")
@_size(
    "--max-kl",
    type=float,
    metavar="X",
    help="Fail above this KL divergence.  [default: int4 0.5, int8 0.05, else 0.01]",
)
@_size("--target-kl", type=float, metavar="X", help="With int4: use the fastest mix of 4 and 8 bits within this KL.")
@_size(
    "--kv-cache",
    type=click.Choice(["int8"]),
    help="An 8-bit KV cache, of which sliding-window layers keep only their window.",
)
@_target(
    "--device", type=click.Choice(["cpu", "cuda"]), help="Choose operators and types for this device.  [default: cpu]"
)
@_target("--layout", type=click.Choice(["file", "folder"]), help="folder is for onnxruntime-genai and transformers.js.")
@_target("--standard-ops", is_flag=True, help="Use only standard ONNX operators, for other runtimes.")
@_target("--cache", type=click.Choice(["auto", "none"]), help="none writes the plain forward pass, with no KV cache.")
@script_options
@option("--quantization-data-file", **_FILE, help="Also write the quantized tensors there, as `kvport dump` does.")
@option("--threads", type=int, metavar="N", help="CPU threads to export with.  [default: one for each core]")
@option("--json", "json_output", is_flag=True, help="Print the report as JSON.")
def export(source: str, out: Path, json_output: bool, loading: dict[str, Any], **options: Any) -> None:
    """Turn SOURCE into one verified ONNX file, OUT.

    SOURCE is a checkpoint file, its folder, a transformers or adapter folder, a hub name, or a script of yours that
    loads a model. A script's own arguments follow --. Most sources need no options: if one is missing, the error
    names it.
    """
    require("export", "`kvport export`")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Torch's switch for huge pages, which are quicker to get.
    import kvport_exporter

    with _interrupted_by_signals(), showing_progress() as progress:
        report = kvport_exporter.export(source, out, progress=progress, **loading, **options)
    if json_output:
        write(as_json(report.model_dump()))
    else:
        write(f"Wrote {report.path} ({size_of(report.size_bytes)}) in {report.seconds:.0f} s\n{summary(report)}")


@contextmanager
def _interrupted_by_signals() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP as Ctrl-C, so that the unfinished file is removed. What nohup ignores stays ignored."""
    with ExitStack() as stack:
        for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
