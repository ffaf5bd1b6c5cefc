"""`kvport_exporter.export`."""

import os
import time
from pathlib import Path
from typing import Any

import torch

from kvport.files import written_whole
from kvport_exporter.errors import as_export_errors
from kvport_exporter.options import split_options
from kvport_exporter.pipeline import Export, Progress
from kvport_exporter.report import Report
from kvport_models import describe, load


def export(
    source: str | os.PathLike[str] | torch.nn.Module,
    path: str | os.PathLike[str],
    *,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Export a checkpoint, folder, hub name or live module. `options` are the flags of `kvport export`.

    `path` is replaced only by a file that passed verification. `progress` is told of each stage.
    """
    started = time.perf_counter()
    report_stage = progress or (lambda _: None)
    loading, wanted = split_options(options)
    out = Path(path)
    with written_whole(out) as draft, as_export_errors(), torch.random.fork_rng(devices=[]), torch.no_grad():
        report_stage("Loading")
        loaded = load(source if isinstance(source, torch.nn.Module) else os.fspath(source), loading)
        manifest = Export(loaded, wanted, report_stage).to_file(draft)
        size = sum(file.stat().st_size for file in draft.parent.rglob("*") if file.is_file())
    facts = {"path": str(out), "tokenizer": loaded.vocabulary.origin, "size_bytes": size}
    return Report(**{**dict(manifest), **facts}, seconds=time.perf_counter() - started)


def describe_source(source: str, loading: dict[str, Any]) -> dict[str, Any]:
    with as_export_errors():
        return describe(source, split_options(loading)[0])
