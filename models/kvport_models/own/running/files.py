"""Keeps a script from saving weights, and from changing or deleting a file that was there before it started.

Scripts clear their log, empty their output folder or save a first checkpoint before they train. What such a write
would have written goes to a scratch file, from which the script can read it back.
"""

import builtins
import io
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from kvport_models.own.running.patching import nothing, replaced

_MAX_COPIED = 1 << 26


@contextmanager
def sparing_files() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="kvport-script-", ignore_cleanup_errors=True) as scratch:
        overlay = _Overlay(Path(os.path.realpath(scratch)))
        substitutes: list[tuple[Any, str, Callable[..., Any]]] = [
            (builtins, "open", overlay.open),
            (io, "open", overlay.open),
            (torch, "save", overlay.save),
            (torch.serialization, "save", overlay.save),
            (safetensors.torch, "serialize_file", nothing),
            (shutil, "rmtree", overlay.remove),
            (os, "mkdir", overlay.mkdir),
            *((os, name, overlay.remove) for name in ("remove", "unlink", "rmdir")),
            *((os, name, overlay.move) for name in ("rename", "replace")),
        ]
        with ExitStack() as stack:
            for owner, name, substitute in substitutes:
                stack.enter_context(replaced(owner, name, substitute))
            yield


class _Overlay:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.started = time.time_ns()
        self.created: set[str] = set()
        self.diverted: dict[str, Path] = {}
        self.spared: set[str] = set()

    def open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = _real(file)
        if path and set(mode) & set("wax+") and path not in self.diverted:
            if not os.path.lexists(path):
                self.created.add(path)
            elif os.path.isfile(path) and self._is_older(path):
                self._divert(path, copy="w" not in mode)
        return original(self.diverted.get(path or "", file), mode, *args, **kwargs)

    def save(self, original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        """Into memory, it is a way to copy."""
        if path := _real(f):
            original(obj, self.diverted.get(path) or self._divert(path), *args, **kwargs)
        elif isinstance(f, io.BytesIO) or Path(str(getattr(f, "name", ""))) in self.diverted.values():
            original(obj, f, *args, **kwargs)

    def remove(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        real = None if kwargs.get("dir_fd") is not None else _real(path)
        if real and (real in self.diverted or self._is_older(real)):
            self.diverted.pop(real, None)
            self.spared.add(real)
        else:
            original(path, *args, **kwargs)

    def mkdir(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        real = _real(path)
        if real and not any(Path(real).is_relative_to(folder) for folder in self.spared if os.path.isdir(real)):
            original(path, *args, **kwargs)
            self.created.add(real)

    def move(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source, target = _real(src) or "", _real(dst) or ""
        if source in self.diverted:
            self.diverted[target] = self.diverted.pop(source)
        elif self._is_older(source):
            self.spared.add(source)
        elif self._is_older(target) and os.path.isfile(source):
            shutil.move(source, self._divert(target))
        else:
            original(src, dst, **kwargs)
            self.created.add(target)

    def _divert(self, path: str, copy: bool = False) -> Path:
        descriptor, name = tempfile.mkstemp(dir=self.scratch)
        os.close(descriptor)
        if copy and os.path.getsize(path) <= _MAX_COPIED:
            shutil.copyfile(path, name)
        self.diverted[path] = Path(name)
        return Path(name)

    def _is_older(self, path: str) -> bool:
        """A folder that the script did not make counts as older, however lately something was written into it."""
        if path in self.created or not os.path.exists(path) or Path(path).is_relative_to(self.scratch):
            return False
        return os.path.isdir(path) or os.stat(path).st_mtime_ns < self.started


def _real(file: Any) -> str | None:
    return os.path.realpath(os.fsdecode(file)) if isinstance(file, str | bytes | os.PathLike) else None
