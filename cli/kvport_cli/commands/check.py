"""Implements `kvport check`, which tests an exported file on this machine."""

import math
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click

from kvport_cli.extras import require
from kvport_cli.flags.placement import model_options
from kvport_cli.flags.shared import command, model_argument, option
from kvport_cli.flags.source import script_options
from kvport_cli.output.report import aligned, quality
from kvport_cli.output.terminal import as_json, note, write
from kvport_common.errors import KvportError


@command("kvport check model.onnx", "kvport check model.onnx ckpt.pt --script train.py")
@model_argument
@click.argument("source", required=False)
@option(
    "--text",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Measure on this text, in place of the model's own samples.",
)
@option(
    "--max-kl",
    type=click.FloatRange(0),
    metavar="X",
    help="Fail above this KL divergence.  [default: the export's limit]",
)
@option("--json", "json_output", is_flag=True, help="Print the result as JSON.")
@model_options
@script_options
def check(
    name: str,
    source: str | None,
    text: Path | None,
    max_kl: float | None,
    json_output: bool,
    placement: dict[str, Any],
    loading: dict[str, Any],
) -> None:
    """Check MODEL's checksum, and run its self-test on this machine. With SOURCE, also compare it with the original.

    The exit status is 0 if it passes. SOURCE takes the loading flags of `export`.
    """
    from kvport.format.model_file import open_model_file
    from kvport.harness import Harness
    from kvport.hub import local_path

    if max_kl is not None and math.isnan(max_kl):
        raise click.UsageError("--max-kl must be a number.")
    if source is not None:
        require("export", "Checking against a source")
    elif text or loading or max_kl is not None:
        raise click.UsageError("These flags compare MODEL with its source. Give SOURCE too.")
    path = local_path(name)
    open_model_file(path).verify_checksum()
    open_file = partial(Harness, path, **placement)
    # The source's code may be run in a fork, which must come before this process starts a GPU's driver.
    found = None
    if source is not None:
        from kvport_exporter.api.compare import compare

        found = compare(open_file, source, loading, text, max_kl)
    harness = open_file()
    for notice in harness.notices:
        note(notice)
    error = harness.require_self_test()
    record: dict[str, Any] = {"model": name, "device": harness.device, "checksum": "ok", "self_test_error": error}
    rows = [("Checksum", "ok"), ("Self-test", f"ok on {harness.device} (logits off by {error:.1e})")]
    failures: list[str] = []
    if found:
        failures = found.failures
        record |= {**asdict(found), "quality": found.quality.model_dump()}
        limit = "quantized, so judged by KL" if found.tolerance is None else f"limit {found.tolerance:.0e}"
        rows[:0] = [("Rests on", found.stand_in)] if found.stand_in else []
        rows += [
            ("Parity", f"largest log-probability error {found.logit_error:.1e} ({limit})"),
            ("Quality", quality(found.quality, found.max_kl, str(text or "the model's own samples"))),
            ("Greedy", f"the same for {found.greedy_agreed} of {found.greedy_steps} tokens"),
        ]
    verdict = "failed" if failures else "passed"
    write(as_json({**record, "passed": not failures}) if json_output else f"{name} {verdict}\n{aligned(rows)}")
    if failures:
        raise KvportError(f"{name} does not match {source}: {', and '.join(failures)}.")
