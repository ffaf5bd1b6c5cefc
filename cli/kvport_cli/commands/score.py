"""Implements `kvport score`, which measures perplexity on a text."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from kvport.text_input import opened_text
from kvport_cli.flags.placement import model_options
from kvport_cli.flags.shared import command, model_argument, option
from kvport_cli.loading import load_model
from kvport_cli.output.progress import progress
from kvport_cli.output.terminal import as_json, note, write


@command("kvport score model.onnx test.txt", "kvport score model.onnx test.txt --window 512 --stride 512 --json")
@model_argument
@click.argument("source", metavar="TEXT_FILE", type=click.Path(path_type=Path))
@option("--window", type=int, metavar="N", help="Tokens per window.  [default: the context, up to 2,048]")
@option("--stride", type=int, metavar="N", help="Tokens from one window to the next.  [default: half the window]")
@option("--json", is_flag=True, help="Print JSON in place of the lines.")
@model_options
def score(
    name: str, source: Path, window: int | None, stride: int | None, json: bool, placement: dict[str, Any]
) -> None:
    """Measure MODEL's perplexity and bits per byte on TEXT_FILE, a UTF-8 text of any length. - is standard input."""
    from kvport.perplexity import measure_perplexity

    with opened_text(source) as pieces:
        model = load_model(name, placement)
        if not model.info.findings.incremental:
            note("This model's logits depend on what follows them, so each token takes a forward pass of its own.")
        with progress("Scoring", source.stat().st_size if source.is_file() else None, unit="bytes") as advance:
            found = measure_perplexity(model, pieces, window, stride, advance)
    if json:
        write(as_json({"model": name, **asdict(found)}))
    else:
        write(f"Perplexity: {found.perplexity:,.3f}\nBits per byte: {found.bits_per_byte:.4f}\n")
        write(f"Scored {found.tokens:,} tokens, in windows of {found.window:,} with a stride of {found.stride:,}.\n")
