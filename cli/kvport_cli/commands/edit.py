"""Implements `kvport edit`, which changes what an exported file stores beside its graph."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from kvport_cli.extras import require
from kvport_cli.flags.shared import command, model_argument
from kvport_cli.flags.source import text_options
from kvport_cli.output.terminal import write


@command(
    "kvport edit model.onnx new.onnx --default temperature=0.7 --default top_k=null",
    "kvport edit model.onnx new.onnx --chat-template chat.jinja --eos-token-id 2",
)
@model_argument
@click.argument("out", type=click.Path(path_type=Path))
@text_options
def edit(name: str, out: Path, changes: dict[str, Any]) -> None:
    """Write MODEL to OUT with other sampling defaults, start or end tokens, chat template or tokenizer.

    The graph and the weights are copied as they are, so their verification still holds. --default KEY=null removes a
    default. --tokenizer needs the export extra.
    """
    from kvport.editing import edit_file
    from kvport.hub import local_path

    if (tokenizer := changes.pop("tokenizer", None)) is not None:
        require("export", "Reading a tokenizer")
        from kvport_exporter.api.sources import tokenizer_changes

        changes["new_tokenizer"] = partial(tokenizer_changes, tokenizer)
    if not changes:
        raise click.UsageError(
            "Say what to change: --default, --bos-token-id, --eos-token-id, --chat-template or --tokenizer."
        )
    manifest = edit_file(local_path(name), out, **changes)
    beside = f", with its weights in {manifest.external_data.name}" if manifest.external_data else ""
    write(f"Wrote {out}{beside}\n")
