"""Exports a model: checks the options and the output, loads the source, and runs the pipeline on it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kvport.format.model_file import FOLDER_MODEL
from kvport.harness import require_chat_template
from kvport.settings import file_defaults
from kvport_common.files import require_onnx_output, written_whole
from kvport_common.hub import refuse_url
from kvport_common.mapped import scratch_in
from kvport_exporter.api.dump import packed_arrays, require_dump_target
from kvport_exporter.api.isolating import isolated_if_needed
from kvport_exporter.api.next_command import ending_with_next_command, shell_command
from kvport_exporter.api.report import Report
from kvport_exporter.driver.pipeline import export_loaded
from kvport_exporter.errors import ExportError
from kvport_exporter.onnx.folder import require_free, write_side_files
from kvport_exporter.options import ExportOptions, split_options
from kvport_exporter.progress import Progress, in_phase, silent
from kvport_models import LoadOptions, load, quantization_data, write_dump

Source = str | os.PathLike[str] | torch.nn.Module


def export(
    source: Source,
    path: str | os.PathLike[str],
    *,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Export a checkpoint, folder, hub name, script or live module. `options` are the flags of `kvport export`.

    `path` is replaced only by a file that passed verification. `progress` is called with each stage's name.
    """
    started = time.perf_counter()
    if isinstance(source, str):
        refuse_url(source)
    loading, wanted = split_options(options)
    out = Path(path)
    is_folder = wanted.layout == "folder"
    if is_folder:
        require_free(out)
    else:
        _require_replaceable(out, source)
    if wanted.quantization_data_file:
        require_dump_target(wanted.quantization_data_file, out)
    file_defaults({}, loading.defaults)  # Refuse a misspelt name before the work.
    with (
        ending_with_next_command(source, path, options),
        written_whole(out, folder=is_folder) as staged,
    ):
        job = partial(_load_and_write, source, loading, wanted, staged, out)
        facts, dump = isolated_if_needed(source, loading, job, progress or silent, staged.parent.parent)
        if wanted.quantization_data_file:
            write_dump(dump, wanted.quantization_data_file)
        size = sum(file.stat().st_size for file in staged.parent.rglob("*") if file.is_file())
    facts.update(path=str(out), size_bytes=size)
    return Report(**facts, seconds=time.perf_counter() - started)


def _load_and_write(
    source: Source, loading: LoadOptions, wanted: ExportOptions, staged: Path, out: Path, progress: Progress
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Load the source and write the verified model to `staged`. Returns the report's facts, and the arrays to dump."""
    with (
        _torch_threads(wanted.threads),
        torch.random.fork_rng(devices=[]),
        torch.no_grad(),
        scratch_in(staged.parent.parent),
    ):
        in_phase(progress, 1, wanted.phases)("Loading")
        loaded = load(source if isinstance(source, torch.nn.Module) else os.fspath(source), loading)
        if loading.chat_template is not None:
            require_chat_template(loading.chat_template, loaded.vocabulary.special_tokens)
        if loaded.stand_in:
            loaded.evidence.insert(0, loaded.stand_in.replace("MODEL.onnx", shell_command([str(out)])))
        # A float export has nothing quantized but what its source had, so a lack of that is refused at once.
        from_source = wanted.quantization_data_file and wanted.chosen_precision in ("fp32", "fp16")
        dump = quantization_data(loaded.source, loading) if from_source else {}
        file = staged / FOLDER_MODEL if wanted.layout == "folder" else staged
        file.parent.mkdir(parents=True, exist_ok=True)
        written = export_loaded(loaded, file, wanted, progress)
        if wanted.layout == "folder":
            write_side_files(staged, written.manifest)
        if wanted.quantization_data_file:
            dump = dump or packed_arrays(file)
    return {**dict(written.manifest), "tokenizer": loaded.vocabulary.origin}, dump


def _require_replaceable(out: Path, source: object) -> None:
    if isinstance(source, str | os.PathLike) and out.is_file() and os.path.exists(source) and out.samefile(source):
        raise ExportError(f"{out} is the source itself. Give the ONNX file a name of its own.")
    require_onnx_output(out)


@contextmanager
def _torch_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
