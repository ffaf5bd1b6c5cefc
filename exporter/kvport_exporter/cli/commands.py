"""The commands that need torch. They import it only once their arguments have been read."""

import functools
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from kvport_exporter.cli.host import Host
from kvport_exporter.progress import Counted

_FILE = click.Path(path_type=Path)


def export_command(host: Host) -> click.Command:
    @click.command()
    @click.argument("source")
    @click.argument("out", type=_FILE)
    @click.option(
        "--precision", type=click.Choice(["fp32", "fp16", "int8", "int4"]), help="[default: fp32; fp16 for CUDA]"
    )
    @click.option(
        "--calibration", type=click.Choice(["auto", "none"]), help="none rounds to nearest: quick, and worse."
    )
    @click.option("--calibration-text", type=_FILE, help="Calibrate on this text, and not on the model's own.")
    @click.option("--max-kl", type=float, help="Fail past this KL.  [default: int4 0.5, int8 0.05, else 0.01]")
    @click.option("--target-kl", type=float, help="With int4: the fastest mix of 4 and 8 bits within this KL.")
    @click.option("--kv-cache", type=click.Choice(["int8"]), help="Keys and values in 8 bits, and only local windows.")
    @click.option("--device", type=click.Choice(["cpu", "cuda"]), help="Choose operators and types for this device.")
    @click.option("--cache", type=click.Choice(["auto", "none"]), help="none writes the plain forward pass.")
    @click.option("--standard-ops", is_flag=True, help="Use only standard ONNX operators.")
    @click.option(
        "--layout", type=click.Choice(["file", "folder"]), help="folder is for onnxruntime-genai and transformers.js."
    )
    @click.option(
        "--quantization-data-file", "--quantization_data_file", type=_FILE, help="Also write what `dump` does."
    )
    @click.option("--threads", type=int, help="CPU threads to export with.  [default: one for each core]")
    @click.option("--json", "json_output", is_flag=True, help="Print the report as JSON.")
    @host.script_options
    def export(source: str, out: Path, json_output: bool, loading: dict[str, Any], **options: Any) -> None:
        """Turn SOURCE into one verified ONNX file, OUT.

        SOURCE is a checkpoint file, its folder, a transformers or adapter folder, a hub name, or a script of yours that
        loads a model. A script's own arguments follow --.
        """
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Torch's switch for huge pages, which are quicker to get.
        from kvport_exporter import api

        _interrupt_on_signals()
        with showing_progress(host.note) as progress:
            report = api.export(source, out, progress=progress, **loading, **options)
        if json_output:
            host.write(host.as_json(report.model_dump()))
        else:
            size = f"{report.size_bytes / 2**20:,.1f} MiB"
            host.write(f"Wrote {report.path} ({size}) in {report.seconds:.0f} s\n{host.summary(report)}")

    return export


def dump_command(host: Host) -> click.Command:
    @click.command()
    @click.argument("source")
    @click.argument("out", type=_FILE)
    @host.source_options
    def dump(source: str, out: Path, loading: dict[str, Any]) -> None:
        """Write the quantized weights, scales and zero points of SOURCE to OUT (.pkl, .npz or .safetensors).

        SOURCE is a checkpoint, or a quantized ONNX file.
        """
        from kvport_exporter.dump import dump_quantized

        path, count = dump_quantized(source, out, loading)
        host.write(f"Wrote {count} arrays to {path}\n")

    return dump


def _interrupt_on_signals() -> None:
    """So that an export that is killed or hung up on still removes its draft. What nohup ignores stays ignored."""
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)


@contextmanager
def showing_progress(note: Callable[[str], None]) -> Iterator[Callable[[str], None]]:
    """One changing line on a terminal, with a bar and the time left. Anywhere else, a line for each stage."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if not console.is_terminal:
        announce = functools.lru_cache(maxsize=1)(note)
        yield lambda stage: announce(stage.stage if isinstance(stage, Counted) else stage)
        return
    name, left = progress.TextColumn("{task.description}", markup=False), progress.TimeRemainingColumn()
    columns = progress.SpinnerColumn(), name, progress.BarColumn(), progress.TaskProgressColumn(), left
    with progress.Progress(*columns, console=console, transient=True, speed_estimate_period=3600) as bars:

        def show(stage: str) -> None:
            title, done, total = (
                (stage.stage, stage.done, stage.total) if isinstance(stage, Counted) else (stage, 0, None)
            )
            if [(task.description, task.total) for task in bars.tasks if task.completed <= done] != [(title, total)]:
                for task in bars.task_ids:
                    bars.remove_task(task)
                bars.add_task(title, total=total)
            bars.update(bars.task_ids[0], completed=done)

        yield show
