"""Dumps the quantized tensors of a checkpoint or of an exported file."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from kvport.format.model_file import is_exported, open_model_file
from kvport_common.hub import refuse_url
from kvport_exporter.errors import ExportError
from kvport_exporter.options import split_options
from kvport_models import quantization_data, write_dump
from kvport_models.dump import dump_path, is_dump


def dump_quantized(source: str, out: Path, loading: dict[str, Any]) -> tuple[Path, int]:
    """Write the dump, and return its path and the number of arrays."""
    refuse_url(source)
    require_dump_target(out)
    arrays = (
        packed_arrays(Path(source)) if is_exported(source) else quantization_data(source, split_options(loading)[0])
    )
    return write_dump(arrays, out), len(arrays)


def require_dump_target(out: Path, model: Path | None = None) -> None:
    """Refuse to replace anything but an empty file or an earlier dump. A checkpoint may have the same suffix."""
    path = dump_path(out)
    if model is not None and path.resolve() == model.resolve():
        raise ExportError(f"The dump and the model would both be {path}. Give each a name of its own.")
    if path.is_file() and path.stat().st_size and not is_dump(path):
        raise ExportError(f"{path} is not an earlier dump, and would be lost. Give another name.")


def packed_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read the quantized matrices of an exported file.

    For each, W[o, k] = (codes[o, k] − zero_points[o, k // block]) · scales[o, k // block].
    """
    file = open_model_file(path)
    file.verify_checksum()
    tensors = {tensor.name: tensor for tensor in onnx.load(file.path, load_external_data=False).graph.initializer}

    def read(name: str) -> np.ndarray:
        return numpy_helper.to_array(tensors[name], str(file.path.parent))

    arrays = {}
    for name, matrix in file.manifest.packed.items():
        codes, scales = read(f"{name}.codes"), read(f"{name}.scales").astype(np.float32)
        zeros = read(f"{name}.zeros") if f"{name}.zeros" in tensors else None
        codes, scales = codes.reshape(matrix.rows, -1), scales.reshape(matrix.rows, -1)
        zeros = None if zeros is None else zeros.reshape(matrix.rows, -1)
        if codes.shape[1] < matrix.block * scales.shape[1]:  # Two codes to a byte.
            codes, zeros = _unpacked(codes), None if zeros is None else _unpacked(zeros)[:, : scales.shape[1]]
        arrays[f"{name}.codes"] = codes[:, : matrix.columns]
        arrays[f"{name}.scales"] = scales
        arrays[f"{name}.zero_points"] = (
            np.full(scales.shape, 1 << (matrix.bits - 1), np.uint8) if zeros is None else zeros
        )
        arrays[f"{name}.block"] = np.array(matrix.block)
    if not arrays:
        raise ExportError(f"{path} holds no quantized weights, so there is nothing to dump.")
    return arrays


def _unpacked(pairs: np.ndarray) -> np.ndarray:
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], -1)
