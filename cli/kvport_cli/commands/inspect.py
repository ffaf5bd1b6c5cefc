"""Implements `kvport inspect`, which describes a checkpoint or an exported file."""

import json
from typing import Any

import click

from kvport_cli.extras import require
from kvport_cli.flags.shared import command, option
from kvport_cli.flags.source import source_options
from kvport_cli.output.report import aligned, summary, under
from kvport_cli.output.terminal import as_json, write
from kvport_common.hub import refuse_url


@command("kvport inspect out/ckpt.pt", "kvport inspect model.onnx --json")
@click.argument("path")
@option("--json", "json_output", is_flag=True, help="Print the result as JSON.")
@source_options
def inspect(path: str, json_output: bool, loading: dict[str, Any]) -> None:
    """Describe PATH, an exported file or a checkpoint. A checkpoint need not be exportable.

    A hub name stands for its checkpoint, and owner/name:file.onnx for an exported file.
    """
    from kvport.format.model_file import is_exported

    refuse_url(path)
    record, text = _exported(path) if is_exported(path) else _checkpoint(path, loading)
    write(as_json(record) if json_output else text)


def _exported(path: str) -> tuple[dict[str, Any], str]:
    from kvport.backend.session import Session
    from kvport.hub import local_path

    session = Session(local_path(path), device="cpu", guarded=False, prepack=False)
    manifest, graph = session.manifest, session.graph
    ports = {"inputs": [*graph.get_inputs(), *graph.get_overridable_initializers()], "outputs": graph.get_outputs()}
    signature = {
        side: [
            {"name": port.name, "type": port.type.rpartition("(")[2].rstrip(")"), "shape": port.shape}
            for port in listed
        ]
        for side, listed in ports.items()
    }
    tokenizer = manifest.tokenizer.get("kind")
    facts = {
        "path": path,
        "format_version": session.file.version,
        **manifest.model_dump(exclude={"weights"}),
        "tokenizer": tokenizer,
    }
    rows = [
        ("Source", manifest.source),
        ("Tokenizer", f"{tokenizer}, {'with a' if manifest.chat_template else 'no'} chat template"),
        ("Ids", f"start {manifest.start_ids}, end {manifest.eos_ids}"),
        ("Defaults", json.dumps(manifest.defaults)),
    ]
    for side, listed in signature.items():
        later = {name for state in manifest.states[2:] for name in (state.input, state.output)}
        lines = [f"{port['name']} {port['type']} {_shape(port)}" for port in listed if port["name"] not in later]
        if later:
            lines.append(f"and {len(manifest.states) - 2} more for the cache")
        rows += under(side.title(), lines)
    return facts | signature, f"{path} (format version {session.file.version})\n{summary(manifest)}{aligned(rows)}"


def _checkpoint(path: str, loading: dict[str, Any]) -> tuple[dict[str, Any], str]:
    require("export", f"{path} is not an exported file, and reading a checkpoint")
    from kvport_exporter.api.sources import describe_source

    record = describe_source(path, loading)
    tensors = [f"{tensor['name']} {tensor['dtype']} {_shape(tensor)}" for tensor in record["tensors"]]
    rows = [
        ("Keys", ", ".join(record["keys"]) or "none but the tensors"),
        ("Family", record["family"] or "unknown"),
        *under("Problem", [record["problem"]] if record["problem"] else []),
        ("Step", "not stored" if record["step"] is None else str(record["step"])),
        ("Parameters", f"{record['parameters']:,}"),
        *under("Settings", [f"{name} = {json.dumps(value)}" for name, value in record["settings"].items()]),
        *under("Cleanup", record["cleanup"]),
        *under("Tensors", tensors),
    ]
    return record, f"{record['path']}\n{aligned(rows)}"


def _shape(tensor: dict[str, Any]) -> str:
    return f"[{', '.join(map(str, tensor['shape']))}]"
