"""Implements `kvport bench`, which times a model."""

from __future__ import annotations

import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click
from rich.table import Column, Table

from kvport_cli.flags.placement import model_options
from kvport_cli.flags.shared import command, model_argument, option
from kvport_cli.loading import load_model
from kvport_cli.output.terminal import as_json, console, note, write
from kvport_common.errors import KvportError

if TYPE_CHECKING:
    from kvport.timing import Timing


def _read_lengths(ctx: click.Context, parameter: click.Parameter, text: str | None) -> list[int]:
    words = (text or "").replace(",", " ").split()
    if not all(re.fullmatch(r"[1-9][0-9]{0,9}", word) for word in words):
        raise click.BadParameter(f"{text!r} is not a list of lengths such as 128,512.")
    return [int(word) for word in words]


@command("kvport bench model.onnx --lengths 128,512")
@model_argument
@option(
    "--lengths",
    metavar="N,N,...",
    callback=_read_lengths,
    help="Prompt lengths in tokens.  [default: those of 128,256,512,1024,2048 that fit the context]",
)
@option(
    "--repeats", type=click.IntRange(min=1), metavar="N", default=3, show_default=True, help="Timed runs per length."
)
@option("--json", is_flag=True, help="Print JSON in place of the table.")
@model_options
def bench(name: str, lengths: list[int], repeats: int, json: bool, placement: dict[str, Any]) -> None:
    """Measure MODEL's prefill speed, decode speed and memory at several prompt lengths, each after a warm-up."""
    from kvport.timing import default_lengths, measure

    model = load_model(name, placement)
    info = model.info
    lengths = _within(lengths, info.context_length) if lengths else default_lengths(info.context_length)
    timings = []
    for length in lengths:
        note(f"Measuring {length:,} tokens")
        timings.append(measure(model, length, repeats))
    if json:
        facts = {
            "parameters": info.parameters,
            "device": model.device,
            "precision": info.precision,
            "cache": info.cache,
        }
        write(as_json({"model": name, **facts, "results": [asdict(timing) for timing in timings]}))
    else:
        write(f"{info.parameters:,} parameters, {info.precision}, cache: {info.cache}, on {model.device}\n")
        with console() as out:
            out.print(_table(timings))


def _within(lengths: list[int], context: int) -> list[int]:
    if min(lengths) > context:
        raise KvportError(f"This model's context is {context:,} tokens. Give --lengths up to that.")
    if max(lengths) > context:
        note(f"Leaving out the lengths past the context of {context:,} tokens.")
    return [length for length in lengths if length <= context]


def _table(timings: list[Timing]) -> Table:
    headings = ("length", "prefill tokens/s", "latency ms", "decode tokens/s", "peak memory MB")
    table = Table(*(Column(heading, justify="right") for heading in headings), box=None)
    for timing in timings:
        figures = (timing.tokens_per_second, timing.latency_ms, timing.decode_tokens_per_second, timing.peak_memory_mb)
        cells = [timing.error] if timing.error else ["-" if value is None else f"{value:,.1f}" for value in figures]
        table.add_row(f"{timing.length:,}", *cells)
    return table
