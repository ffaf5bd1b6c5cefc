"""Refusing at the start an export that would run out of memory or disk."""

import shutil
from pathlib import Path

import psutil

from kvport_common.errors import Remedy
from kvport_exporter.errors import ExportError
from kvport_exporter.options import ExportOptions

_BYTES_A_WEIGHT = {"fp32": 2.0, "fp16": 2.0, "int8": 1.0, "int4": 0.5}  # fp32 keeps 16-bit weights as they are.


def require_room(weights: int, options: ExportOptions, folder: Path) -> None:
    """The needs are lower bounds, so that nothing is refused that would have fitted."""
    precision = options.chosen_precision
    result = weights * _BYTES_A_WEIGHT[precision]
    # The float file is removed before a smaller one is made. The codes lie beside that one, and so do the balanced
    # weights that int4 is calibrated on.
    scratch = weights * (4 if options.calibrates and precision == "int4" else 1) if options.packs else 0
    disk = max(weights * _BYTES_A_WEIGHT["fp32"], result + scratch)
    # ONNX Runtime maps float weights. It copies packed ones, and widens the rest.
    widens = options.half_activations or (options.packs and options.standard_ops)
    memory = result if options.packs and not options.standard_ops else 4 * weights if widens else 0
    task = f"Exporting {weights / 1e6:,.0f} million weights to {precision} needs at least"
    if disk > (free := shutil.disk_usage(folder).free):
        raise ExportError(
            f"{task} {_gib(disk)} of disk while it works, and the output's disk has {_gib(free)} free. "
            "Make room, or write to another disk."
        )
    if memory > (free := psutil.virtual_memory().available + psutil.swap_memory().free):
        smaller = "" if precision == "int4" else ", or use --precision int4"
        raise ExportError(
            f"{task} {_gib(memory)} of memory to run the result, and {_gib(free)} is free. "
            f"Close other programs{smaller}.",
            None if precision == "int4" else Remedy(precision="int4"),
        )


def _gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"
