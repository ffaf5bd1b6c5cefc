"""Lets a script that was written for GPUs and several processes start in this one process, on any machine."""

import os
import socket
import sys
import traceback
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from kvport_common.errors import KvportError
from kvport_models.user_code.cpu import OnCpu
from kvport_models.user_code.running.patching import nothing, replaced
from kvport_models.user_code.running.process import is_users

_CUDA_ANSWERS = {
    **dict.fromkeys(("set_device", "synchronize", "reset_peak_memory_stats")),
    **dict.fromkeys(("current_device", "max_memory_allocated", "memory_allocated"), 0),
    "is_bf16_supported": True,
    "get_device_name": "CPU",
}
_LINES_OF_A_CHECK = 5
"""A script that fails this soon after it has asked for a GPU is taken to fail for the lack of one."""


class GpuChecks:
    """Lets a script past a check such as `assert torch.cuda.is_available()`, on a machine with no GPU.

    Everywhere else the answer stays False, so that code with a path for the CPU takes it.
    """

    def __init__(self) -> None:
        self._asked: set[tuple[str, int]] = set()
        self._waived: set[tuple[str, int]] = set()

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Note the lines that ask for a GPU in this block, and answer True at those that have been waived."""
        with replaced(torch.cuda, "is_available", self._is_available):
            yield

    def waive(self, error: BaseException) -> bool:
        """Waive the check that ended a run with `error`. Returns whether there is one, so that a new run may pass."""
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
        if not own:
            return False
        near = {(own[-1].filename, (own[-1].lineno or 0) - back) for back in range(_LINES_OF_A_CHECK + 1)}
        checks = (near & self._asked) - self._waived
        self._waived |= checks
        return bool(checks)

    def _is_available(self, original: Any) -> bool:
        if original():
            return True
        caller = sys._getframe(2)
        self._asked.add(place := (caller.f_code.co_filename, caller.f_lineno))
        return place in self._waived


@contextmanager
def as_single_process() -> Iterator[None]:
    """Run a block as the only rank, with no loader workers, and with the CPU in place of a missing GPU."""
    with ExitStack() as stack:
        stack.enter_context(replaced(torch, "load", _load))
        stack.enter_context(replaced(torch.multiprocessing, "spawn", _spawn))
        stack.enter_context(replaced(DataLoader, "__iter__", _without_workers))
        if dist.is_available():
            stack.enter_context(replaced(dist, "init_process_group", _group_of_one))
        if not torch.cuda.is_available():
            stack.enter_context(OnCpu())
            stack.enter_context(replaced(torch, "set_default_tensor_type", nothing))
            stack.enter_context(replaced(torch.nn.parallel.DistributedDataParallel, "__init__", _without_devices))
            for name, answer in _CUDA_ANSWERS.items():
                stack.enter_context(replaced(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        yield


def _load(original: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Call torch.load, after checking the archive's CRCs, which it does not. With no GPU, tensors go to the CPU."""
    if isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f):
        with zipfile.ZipFile(f) as archive:
            if all(entry.CRC or not entry.file_size for entry in archive.infolist()) and archive.testzip():
                raise KvportError(f"{os.fspath(f)} is damaged: it fails its checksum. Copy or save it again.")
    needs_gpu = not torch.cuda.is_available() and str(map_location) != "meta"
    return original(f, "cpu" if needs_gpu else map_location, *args, **kwargs)


def _spawn(original: Any, fn: Any, args: tuple[Any, ...] = (), nprocs: int = 1, *rest: Any, **kwargs: Any) -> None:
    """Run the first rank in this process. Another process would train, out of our reach."""
    fn(0, *args)


def _without_workers(original: Any, loader: DataLoader) -> Any:
    loader.num_workers, loader.timeout, loader.pin_memory = 0, 0, False
    return original(loader)


def _group_of_one(original: Any, *args: Any, **kwargs: Any) -> None:
    """Start a process group of one rank. It stays, as a model's layers may ask for their rank in each pass."""
    if not dist.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]  # The loopback interface.
        original("gloo", store=dist.HashStore(), rank=0, world_size=1)


def _without_devices(original: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    original(wrapper, module)
