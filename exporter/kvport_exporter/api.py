"""`kvport_exporter.export`."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from kvport.files import written_whole
from kvport_exporter.errors import ExportError
from kvport_exporter.options import ExportOptions
from kvport_exporter.pipeline import Export, Progress
from kvport_exporter.report import Report
from kvport_models import LoadError, LoadOptions, load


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


def split_options(options: dict[str, Any]) -> tuple[LoadOptions, ExportOptions]:
    loading = {field.name for field in fields(LoadOptions)}
    given = {name: value for name, value in options.items() if value is not None}
    for name in ("allow_missing", "ignore_key", "eos_token_id"):
        if isinstance(given.get(name), str | int):
            given[name] = (given[name],)
    try:
        wanted = ExportOptions(**{name: value for name, value in given.items() if name not in loading})
    except ValidationError as error:
        first = error.errors()[0]
        problem = "There is no such option" if first["type"] == "extra_forbidden" else first["msg"]
        raise ExportError(f"{first['loc'][0]}={first['input']!r}: {problem}.") from None
    return LoadOptions(**{name: value for name, value in given.items() if name in loading}), wanted


@contextmanager
def as_export_errors() -> Iterator[None]:
    """Loading knows nothing of the runtime, and so nothing of KvportError."""
    try:
        yield
    except LoadError as error:
        raise ExportError(str(error)) from error
