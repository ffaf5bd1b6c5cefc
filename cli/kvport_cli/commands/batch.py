"""Implements `kvport batch`, which continues the prompt on each line of a JSONL file."""

from contextlib import closing
from pathlib import Path
from typing import Any

import click

from kvport_cli.extras import require
from kvport_cli.flags.placement import generating_model_options
from kvport_cli.flags.sampling import note_unused_draft, sampling_options
from kvport_cli.flags.shared import command, model_argument, option
from kvport_cli.inputs import require_own_output
from kvport_cli.output.progress import progress
from kvport_cli.output.terminal import note
from kvport_common.errors import KvportError

_PATH = click.Path(path_type=Path)


@command(
    "kvport batch model.onnx prompts.jsonl answers.jsonl --max-new-tokens 64",
    "kvport batch model.onnx prompts.jsonl answers.jsonl --max-new-tokens 64 --resume",
)
@model_argument
@click.argument("source", metavar="IN.jsonl", type=_PATH)
@click.argument("target", metavar="OUT.jsonl", type=_PATH)
@option("--resume", is_flag=True, help="Continue after the lines that OUT.jsonl already has.")
@option("--overwrite", is_flag=True, help="Replace OUT.jsonl.")
@option(
    "--batch-size",
    type=click.IntRange(1, 64),
    metavar="N",
    default=16,
    show_default=True,
    help="Lines that are decoded together.",
)
@option(
    "--ray",
    "address",
    is_flag=False,
    flag_value="local",
    metavar="[ADDRESS]",
    help="Run on Ray Data: on the cluster at ADDRESS, or on one started here.",
)
@option("--workers", type=click.IntRange(1, 4096), metavar="N", help="Ray workers.  [default: as many as fit]")
@sampling_options
@generating_model_options
def batch(
    name: str,
    source: Path,
    target: Path,
    resume: bool,
    overwrite: bool,
    batch_size: int,
    address: str | None,
    workers: int | None,
    placement: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Continue the prompt on each line of IN.jsonl, into OUT.jsonl.

    A line is {"prompt": "...", ...}, and may hold its own "settings": {"temperature": 0, ...}. Its output line keeps
    its fields, and adds `completion` and `finish_reason`, or `error` and `line`.
    """
    from kvport.bulk.job import BatchJob
    from kvport.bulk.output import open_output
    from kvport.hub import local_path

    if address is not None:
        require("ray", "`--ray`")
    elif workers is not None:
        raise click.UsageError("--workers is for --ray.")
    model = local_path(name)
    _check_paths(model, source, target, resume=resume, overwrite=overwrite)
    note_unused_draft(settings, placement)
    job = BatchJob(model, source, placement, settings, batch_size=batch_size, address=address, workers=workers)
    for notice in job.notices:
        note(notice)
    with open_output(target, resume=resume, overwrite=overwrite) as output:
        if resume:
            output.resume(job.records())
        with (
            closing(job.answers(skip=output.records)) as answers,
            progress("Generating", job.total, output.records) as advance,
        ):
            for answer in answers:
                output.write(answer)
                advance(1)
    if output.failures == output.records > 0:
        raise KvportError(f"Every line of {source} failed, and {target} says why. The first: {output.first_error}")
    failures = f"; {output.failures:,} of them hold an `error`" if output.failures else ""
    note(f"{target} has {output.records:,} lines{failures}.")


def _check_paths(model: Path, source: Path, target: Path, *, resume: bool, overwrite: bool) -> None:
    from kvport.bulk.output import require_empty

    if resume and overwrite:
        raise click.UsageError("Give --resume or --overwrite, not both.")
    if not source.is_file():
        raise KvportError(f"{source} is not a file. Give a JSONL file; a pipe will not do, as it is read twice.")
    if target.is_file() and any(path.exists() and target.samefile(path) for path in (source, model)):
        raise KvportError(f"{target} is one of the inputs. Give another output file.")
    require_own_output(target, model)
    if not (resume or overwrite):
        require_empty(target)
