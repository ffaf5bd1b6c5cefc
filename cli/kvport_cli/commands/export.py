"""`kvport export`."""

import os
import signal
from pathlib import Path
from typing import Any

import click

from kvport_cli.extras import require
from kvport_cli.flags.source import script_options
from kvport_cli.output.progress import showing_progress
from kvport_cli.output.report import summary
from kvport_cli.output.terminal import as_json, write

_FILE = click.Path(path_type=Path)


@click.command()
@click.argument("source")
@click.argument("out", type=_FILE)
@click.option("--precision", type=click.Choice(["fp32", "fp16", "int8", "int4"]), help="[default: fp32; fp16 for CUDA]")
@click.option("--calibration", type=click.Choice(["auto", "none"]), help="none rounds to nearest: quick, and worse.")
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
@click.option("--quantization-data-file", "--quantization_data_file", type=_FILE, help="Also write what `dump` does.")
@click.option("--threads", type=int, help="CPU threads to export with.  [default: one for each core]")
@click.option("--json", "json_output", is_flag=True, help="Print the report as JSON.")
@script_options
def export(source: str, out: Path, json_output: bool, loading: dict[str, Any], **options: Any) -> None:
    """Turn SOURCE into one verified ONNX file, OUT.

    SOURCE is a checkpoint file, its folder, a transformers or adapter folder, a hub name, or a script of yours that
    loads a model. A script's own arguments follow --.
    """
    require("export", "`kvport export`")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Torch's switch for huge pages, which are quicker to get.
    import kvport_exporter

    _interrupt_on_signals()
    with showing_progress() as progress:
        report = kvport_exporter.export(source, out, progress=progress, **loading, **options)
    if json_output:
        write(as_json(report.model_dump()))
    else:
        size = f"{report.size_bytes / 2**20:,.1f} MiB"
        write(f"Wrote {report.path} ({size}) in {report.seconds:.0f} s\n{summary(report)}")


def _interrupt_on_signals() -> None:
    """So that an export that is killed or hung up on still removes its draft. What nohup ignores stays ignored."""
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)
