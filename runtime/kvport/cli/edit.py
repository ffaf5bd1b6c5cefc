"""`kvport edit`."""

from pathlib import Path
from typing import Any

import click

from kvport.cli.source_options import convention_options
from kvport.cli.terminal import write


@click.command()
@click.argument("path", metavar="MODEL", type=click.Path(path_type=Path))
@click.argument("out", type=click.Path(path_type=Path))
@convention_options
def edit(path: Path, out: Path, changes: dict[str, Any]) -> None:
    """Write MODEL to OUT with other sampling defaults, start or end tokens, or another chat template.

    The graph and the weights are copied as they are, so their proof still holds. --default KEY=null removes a default.
    """
    from kvport.editing import edit_file

    if not changes:
        raise click.UsageError("Say what to change: --default, --bos-token-id, --eos-token-id or --chat-template.")
    manifest = edit_file(path, out, **changes)
    beside = f", with its weights in {manifest.external_data.name}" if manifest.external_data else ""
    write(f"Wrote {out}{beside}\n")
