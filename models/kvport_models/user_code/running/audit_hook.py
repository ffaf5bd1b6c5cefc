"""Protects earlier files where the operating system offers no isolation.

An audit hook sees what Python code is about to do, and raises PermissionError if that would change an earlier file or
start a process. The commonest case, opening an earlier file to write it, is redirected to a scratch copy instead, so
that a script which reopens its log still runs. New files are made in place, and removed afterwards.

Compiled code raises no audit events, so the compiled writers that training scripts use are wrapped by name.
"""

import builtins
import functools
import gc
import io
import os
import re
import shutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qs, urlsplit
from urllib.request import url2pathname
from weakref import WeakKeyDictionary

import safetensors.torch
import sentencepiece
import tokenizers
import torch

from kvport_models.user_code.running.patching import replaced
from kvport_models.user_code.running.process import started_by

Result = TypeVar("Result")

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
_STARTS_A_PROCESS = frozenset(
    "subprocess.Popen os.system os.exec os.fork os.forkpty os.posix_spawn os.spawn os.startfile _winapi.CreateProcess "
    "kvport.process".split()
)
_CHANGES_A_FILE = frozenset("os.truncate os.chmod os.chown os.chflags os.utime os.setxattr os.removexattr".split())
_REMOVES = frozenset(("os.remove", "os.rmdir", "shutil.rmtree"))
_WATCHED = {
    *("open", "os.mkdir", "os.rename", "os.link", "os.symlink", "sqlite3.connect", "_winapi.CopyFile2"),
    *(_STARTS_A_PROCESS | _CHANGES_A_FILE | _REMOVES),
}
_COMPILED_WRITERS = (  # The owner and name of each function, and the position and name of its path.
    (safetensors.torch, "serialize_file", 1, "filename"),
    (tokenizers.Tokenizer, "save", 1, "path"),
)
_WHY = "This system offers kvport no isolation, so the code that it runs may not"

_guards: WeakKeyDictionary[threading.Thread, "_Guard | None"] = WeakKeyDictionary()
"""The guard of each thread that is running the user's code."""
_lasting_patches: list[ExitStack] = []
"""Wrappers that stay in place, because a thread of the user's code has yet to wake. Other threads pass through them."""


@contextmanager
def protecting_files(writable: Sequence[Path] = (), is_for_a_whole_job: bool = False) -> Iterator[None]:
    """Guard this thread, and those that it starts, for the length of the block. The folders `writable` are exempt."""
    _install_hook()
    owner = threading.current_thread()
    with _in_force(None), tempfile.TemporaryDirectory(prefix="kvport-script-", ignore_cleanup_errors=True) as scratch:
        guard = _Guard([Path(os.path.realpath(folder)) for folder in (Path(scratch), *writable)], is_for_a_whole_job)
        patches = _wrapped_writers()
        try:
            with _in_force(guard):
                yield
        finally:
            if any(started_by.get(thread) is owner for thread in threading.enumerate()):
                _lasting_patches.append(patches)
            else:
                patches.close()
            guard.remove_new_files()


def run_guarded(
    job: Callable[[Callable[[Any], None]], Result], listener: Callable[[Any], None], writable: Sequence[Path]
) -> Result:
    """Return `job(listener)`, guarded until the user's objects are gone: forward passes and `__del__` may write too.

    `listener` is the caller's own code, and is not guarded. torch may start a compiler, so processes are allowed.
    """

    def unguarded(message: Any) -> None:
        with _in_force(None):
            listener(message)

    gc.collect()  # The caller's own garbage may have files to write.
    with protecting_files(writable, is_for_a_whole_job=True):
        try:
            return job(unguarded)
        except BaseException as error:
            cause: BaseException | None = error
            while cause:  # Their frames would keep the objects alive.
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
            raise
        finally:
            gc.collect()


@contextmanager
def _in_force(guard: "_Guard | None") -> Iterator[None]:
    """Make `guard` this thread's for the length of the block."""
    owner = threading.current_thread()
    outer, _guards[owner] = _guards.get(owner), guard
    try:
        yield
    finally:
        _guards[owner] = outer


def _current_guard() -> "_Guard | None":
    """Return the guard of the calling thread. A thread that has outlived its script is ended here."""
    thread = threading.current_thread()
    guard = _guards.get(started_by.get(thread, thread))
    if thread in started_by and (guard is None or guard.is_for_a_whole_job):
        raise SystemExit
    return guard


@functools.cache
def _install_hook() -> None:
    """Install the audit hook, once for the life of the process, since one cannot be removed."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in _WATCHED and (guard := _current_guard()):
            guard.review(event, args)

    sys.addaudithook(hook)


def _wrapped_writers() -> ExitStack:
    patches = ExitStack()
    patches.enter_context(replaced(io, "open", _open, builtins))
    patches.enter_context(replaced(torch.serialization, "save", functools.partial(_write, 1, "f"), torch))
    substitutes: list[tuple[Any, str, Callable[..., Any]]] = [
        (os, "open", _open_descriptor),
        (BaseProcess, "start", _start_process),
        (tokenizers.models.Model, "save", _save_vocabulary),
        *((sentencepiece.SentencePieceTrainer, name, _train_pieces) for name in ("train", "Train")),
        *((owner, name, functools.partial(_write, place, key)) for owner, name, place, key in _COMPILED_WRITERS),
    ]
    for owner, name, substitute in substitutes:
        patches.enter_context(replaced(owner, name, substitute))
    return patches


def _redirected(file: Any, *, writes: bool, keeps_contents: bool) -> Any:
    guard = _current_guard()
    return guard.redirected(file, writes, keeps_contents) if guard else file


def _open(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    file = _redirected(file, writes=not set(mode).isdisjoint("wa+"), keeps_contents="w" not in mode)
    return original(file, mode, *args, **kwargs)


def _open_descriptor(original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    writes = bool(flags & _WRITING)
    if kwargs.get("dir_fd") is None:
        path = _redirected(path, writes=writes and not flags & os.O_EXCL, keeps_contents=not flags & os.O_TRUNC)
    elif writes and _current_guard():  # The audit event does not say which folder the name is in.
        raise PermissionError(f"{_WHY} write {path!r} by way of a folder's descriptor.")
    return original(path, flags, *args, **kwargs)


def _write(position: int, keyword: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a compiled writer with a path that is safe to write."""
    arguments = list(args)
    file = arguments.pop(position) if position < len(arguments) else kwargs.pop(keyword, None)
    _announce(file := _redirected(file, writes=True, keeps_contents=False))
    if position < len(args):
        return original(*arguments[:position], file, *arguments[position:], **kwargs)
    return original(*arguments, **{keyword: file}, **kwargs)


def _save_vocabulary(original: Any, model: Any, folder: str, prefix: str | None = None, name: str | None = None) -> Any:
    start = f"{prefix or name}-" if prefix or name else ""
    _announce(*(Path(folder, start + file) for file in ("vocab.json", "vocab.txt", "merges.txt", "unigram.json")))
    return original(model, folder, prefix or name)


def _train_pieces(original: Any, *args: Any, **kwargs: Any) -> Any:
    prefixes = [*re.findall(r"--model_prefix=(\S+)", " ".join(map(str, args))), kwargs.get("model_prefix")]
    _announce(*(f"{prefix}.{suffix}" for prefix in prefixes if prefix for suffix in ("model", "vocab")))
    return original(*args, **kwargs)


def _start_process(original: Any, process: BaseProcess) -> None:
    """Start a process after raising an audit event, which multiprocessing's `spawn` method does not."""
    sys.audit("kvport.process", process.name)
    original(process)


def _announce(*files: Any) -> None:
    """Tell the hook of files that compiled code is about to write."""
    for file in files:
        sys.audit("open", file, "w", os.O_WRONLY)


class _Guard:
    """Tracks the files that one run of the user's code has made, and so may change."""

    def __init__(self, writable: list[Path], is_for_a_whole_job: bool) -> None:
        """The first of `writable` is the scratch folder."""
        self._scratch, self._writable = writable[0], writable
        self.is_for_a_whole_job = is_for_a_whole_job
        self._new: set[Path] = set()
        self._copies: dict[Path, str] = {}

    def redirected(self, file: Any, writes: bool, keeps_contents: bool) -> Any:
        """Return the scratch copy that replaces an earlier file from its first write on, or else `file` itself."""
        path = _resolved(file)
        if path and writes and path not in self._copies and os.path.isfile(path) and not self._owns(path):
            copy = Path(tempfile.mkdtemp(dir=self._scratch), path.name)
            if keeps_contents:
                shutil.copyfile(path, copy)
            else:
                copy.touch()
            self._copies[path] = str(copy)
        return self._copies.get(path, file) if path else file

    def review(self, event: str, args: tuple[Any, ...]) -> None:
        """Raise PermissionError if the audited operation would do harm, and note the files that it makes."""
        if event in _STARTS_A_PROCESS and not self.is_for_a_whole_job:
            raise PermissionError(f"{_WHY} start a process, which could write anywhere. Take that step out.")
        if event == "open":
            is_exclusive = args[2] & os.O_EXCL and args[2] & os.O_CREAT
            if args[2] & _WRITING:
                (self._make if is_exclusive else self._write)(_resolved(args[0]))
        elif event in _CHANGES_A_FILE:
            self._write(_resolved(args[0]))
        elif event in _REMOVES:
            self._remove(args[0], args[-1])
        elif event == "os.mkdir" and args[-1] == -1:
            self._make(_entry(args[0]))
        elif event == "os.rename":
            self._rename(*args)
        elif event in ("os.link", "os.symlink"):
            if event == "os.link":  # A write through the new name would reach the file.
                self._require_own(_resolved(args[0]), "link to")
            self._make(_entry(args[1]))
        elif event == "_winapi.CopyFile2":
            self._write(_resolved(args[1]))
        elif event == "sqlite3.connect":
            self._write(_resolved(_database_file(args[0])))

    def remove_new_files(self) -> None:
        """Delete what the code made. A new folder stays if another program has put a file into it."""
        for path in sorted((path for path in self._new if not self._is_writable(path)), reverse=True):
            if _entry(path) != path:  # A folder on the way has since become a link, perhaps to earlier files.
                continue
            with suppress(OSError):
                (os.rmdir if path.is_dir() and not path.is_symlink() else os.remove)(path)

    def _owns(self, path: Path) -> bool:
        return path in self._new or self._is_writable(path)

    def _is_writable(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._writable))

    def _require_own(self, path: Path | None, action: str) -> None:
        if path and os.path.lexists(path) and not self._owns(path):
            raise PermissionError(f"{_WHY} {action} {path}, which was there before. Point it at a new folder.")

    def _make(self, path: Path | None) -> None:
        if path and not os.path.lexists(path):
            self._new.add(path)

    def _write(self, path: Path | None) -> None:
        if path and os.path.isfile(path):  # Not a terminal, a pipe or the null device.
            self._require_own(path, "change")
        self._make(path)

    def _remove(self, name: Any, folder: int | None, action: str = "delete") -> None:
        if folder is None or folder == -1:
            self._require_own(_entry(name), action)
            return
        inside = os.fstat(folder)  # `shutil.rmtree` names each file by its folder's descriptor.
        if not any(os.path.isdir(path) and os.path.samestat(inside, path.stat()) for path in list(self._new)):
            raise PermissionError(f"{_WHY} {action} {name!r}, which is in an earlier folder.")

    def _rename(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        self._remove(source, source_folder, "move")
        self._remove(target, target_folder, "replace")
        old, new = _entry(source), _entry(target)
        if old and new and source_folder == target_folder == -1:
            self._new |= {new / path.relative_to(old) for path in list(self._new) if path.is_relative_to(old)}


def _resolved(file: Any) -> Path | None:
    """Return the file that a path leads to, through any links. None for a descriptor or a stream."""
    return Path(os.path.realpath(os.fsdecode(file))) if isinstance(file, str | bytes | os.PathLike) else None


def _entry(file: Any) -> Path | None:
    """Like `_resolved`, but a path that ends in a link stands for the link itself."""
    if (path := _resolved(file)) and os.path.islink(file):
        folder, name = os.path.split(os.fsdecode(file))
        return Path(os.path.realpath(folder), name)
    return path


def _database_file(database: Any) -> str | None:
    """Return the file that `sqlite3.connect` may write."""
    name = os.fsdecode(database)
    if name.startswith("file:"):
        address = urlsplit(name)
        is_harmless = parse_qs(address.query).get("mode") in (["ro"], ["memory"])
        name = "" if is_harmless else url2pathname(address.path)
    return None if name in ("", ":memory:") else name
