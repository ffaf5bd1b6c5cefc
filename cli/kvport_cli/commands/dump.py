"""Implements `kvport dump`, which writes out quantized weights, scales and zero points."""

from pathlib import Path
from typing import Any

import click

from kvport_cli.extras import require
from kvport_cli.flags.shared import command
from kvport_cli.flags.source import source_options
from kvport_cli.output.terminal import write


@command("kvport dump out/ckpt.pt weights.npz", "kvport dump int4.onnx weights.safetensors")
@click.argument("source")
@click.argument("out", type=click.Path(path_type=Path))
@source_options
def dump(source: str, out: Path, loading: dict[str, Any]) -> None:
    """Write the quantized weights, scales and zero points of SOURCE to OUT (.pkl, .npz or .safetensors).

    SOURCE is a checkpoint, or a quantized ONNX file.
    """
    require("export", "`kvport dump`")
    from kvport_exporter.api.dump import dump_quantized

    path, count = dump_quantized(source, out, loading)
    write(f"Wrote {count} arrays to {path}\n")
