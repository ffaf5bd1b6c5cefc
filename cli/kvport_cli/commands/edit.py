"""`kvport edit`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from kvport_cli.extras import require
from kvport_cli.flags.source import convention_options
from kvport_cli.output.terminal import write


@click.command()
@click.argument("path", metavar="MODEL", type=click.Path(path_type=Path))
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--tokenizer", help="Store this tokenizer: whatever `export --tokenizer` takes. Needs the export extra.")
@convention_options
def edit(path: Path, out: Path, tokenizer: str | None, changes: dict[str, Any]) -> None:
    """Write MODEL to OUT with other sampling defaults, start or end tokens, chat template or tokenizer.

    The graph and the weights are copied as they are, so their proof still holds. --default KEY=null removes a default.
    """
    from kvport.editing import edit_file

    if tokenizer is not None:
        require("export", "Reading a tokenizer")
        from kvport_exporter.api.export import tokenizer_changes

        changes["new_tokenizer"] = partial(tokenizer_changes, tokenizer)
    if not changes:
        raise click.UsageError(
            "Say what to change: --default, --bos-token-id, --eos-token-id, --chat-template or --tokenizer."
        )
    manifest = edit_file(path, out, **changes)
    beside = f", with its weights in {manifest.external_data.name}" if manifest.external_data else ""
    write(f"Wrote {out}{beside}\n")
