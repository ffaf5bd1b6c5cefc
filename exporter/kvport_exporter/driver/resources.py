"""Refuses at the start an export that would run out of memory or disk."""

import math
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from kvport_common.errors import Remedy
from kvport_exporter.errors import ExportError
from kvport_exporter.options import ExportOptions

_BYTES_PER_WEIGHT = {"fp32": 2.0, "fp16": 2.0, "int8": 1.0, "int4": 0.5}  # fp32 keeps 16-bit weights as they are.
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def require_room(weights: int, options: ExportOptions, folder: Path) -> None:
    """Refuse an export that lacks disk or memory. The needs are lower bounds, so nothing is refused that would fit."""
    precision = options.chosen_precision
    result = weights * _BYTES_PER_WEIGHT[precision]
    # The float file is removed before a smaller one is made. Scratch files hold the quantized codes, and the
    # rescaled weights that int4 is calibrated on.
    scratch = weights * (4 if options.calibrates and precision == "int4" else 1) if options.packs else 0
    disk = max(weights * _BYTES_PER_WEIGHT["fp32"], result + scratch)
    # ONNX Runtime maps float weights. It copies packed ones, and widens the rest.
    widens = options.half_activations or (options.packs and options.standard_ops)
    memory = result if options.packs and not options.standard_ops else 4 * weights if widens else 0
    task = f"Exporting {weights / 1e6:,.0f} million weights to {precision} needs at least"
    if disk > (free := shutil.disk_usage(folder).free):
        raise ExportError(
            f"{task} {_gib(disk)} of disk while it works, and the output's disk has {_gib(free)} free. "
            "Make room, or write to another disk."
        )
    if memory > (available := free_memory()):
        smaller = "" if precision == "int4" else ", or use --precision int4"
        raise ExportError(
            f"{task} {_gib(memory)} of memory to run the result, and {_gib(available)} is free. "
            f"Close other programs or raise the container's limit{smaller}.",
            None if precision == "int4" else Remedy(precision="int4"),
        )


def free_memory() -> float:
    """Return the bytes of memory and swap that this process can still get, also within a container's limit."""
    try:
        swap = psutil.swap_memory().free
    except (OSError, RuntimeError):  # Windows reads it from performance counters, which may be switched off.
        swap = 0
    return min([psutil.virtual_memory().available + swap, *(_room_in(group, swap) for group in _memory_cgroups())])


def _memory_cgroups() -> list[Path]:
    """List this process's control groups and their parents, whose limits all apply. Only Linux has them."""
    groups = []
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers in ("", "memory"):  # Version 2, and version 1.
                own = Path(name.lstrip("/"))
                groups += [_CGROUPS / controllers / part for part in (own, *own.parents)]
    return groups


def _room_in(group: Path, swap: int) -> float:
    """Return what a control group can still take. Cached files are dropped on demand, so they do not count as used."""
    try:
        statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except OSError:  # A container sees only its own part of the tree.
        return math.inf
    if "anon" in statistics:
        limit, used = _limit(group / "memory.max") + min(swap, _limit(group / "memory.swap.max")), statistics["anon"]
    else:
        limit = min(_limit(group / "memory.limit_in_bytes") + swap, _limit(group / "memory.memsw.limit_in_bytes"))
        used = statistics.get("total_rss", "0")
    return max(limit - int(used), 0)


def _limit(file: Path) -> float:
    try:
        return int(file.read_text())
    except (OSError, ValueError):  # No such file, or "max".
        return math.inf


def _gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"
