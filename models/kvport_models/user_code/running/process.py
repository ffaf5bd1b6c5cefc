"""Undoes what a script changes in the process, which may be the caller's own program, and ends its threads."""

import atexit
import builtins
import ctypes
import os
import signal
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from kvport_models.user_code.running.patching import replaced

_QUIET = {"WANDB_MODE": "disabled", "MPLBACKEND": "agg"}
"""No run is logged, and no window waits to be closed."""
_INSTALLED = tuple(os.path.realpath(sysconfig.get_path(name)) + os.sep for name in ("stdlib", "purelib", "platlib"))
_TORCH_STATE: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (torch.get_default_device, lambda device: torch.set_default_device(None if device.type == "cpu" else device)),
    (os.getcwd, os.chdir),
]


def is_users(file: object) -> bool:
    """Return whether the source at this path is outside Python's library and the installed packages."""
    if not isinstance(file, str) or not os.path.isfile(file):
        return False
    path = os.path.realpath(file)
    return not path.startswith(_INSTALLED) and "site-packages" not in path


@contextmanager
def restoring_process_state(argv: Sequence[str]) -> Iterator[None]:
    """Run a block with `argv`, and then restore torch's global state, the environment, signals and streams."""
    with ExitStack() as stack:
        for get, put in _TORCH_STATE:
            with suppress(RuntimeError):  # The precision cannot be read once two of torch's interfaces have set it.
                stack.callback(_put_back, get, put, get())
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.getsignal(number) or signal.SIG_DFL)
        stack.callback(setattr, sys, "argv", sys.argv)
        stack.callback(setattr, sys, "stderr", sys.stderr)
        stack.callback(_restore_environment, dict(os.environ))
        stack.enter_context(replaced(atexit, "register", _register_at_exit))
        stack.enter_context(replaced(builtins, "input", partial(_answer, iter(["0", ""]))))
        stack.enter_context(_children_print_to_stderr())
        sys.argv = list(argv)
        os.environ.update(_QUIET)
        torch.set_grad_enabled(True)
        yield


def _put_back(get: Callable[[], Any], put: Callable[[Any], Any], value: Any) -> None:
    with suppress(RuntimeError):
        if get() == value:
            return
    put(value)


def _restore_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update(saved)


def _answer(answers: Iterator[str], original: Any, *args: Any) -> str:
    """Answer `input()` once standard input has ended: "0" is a prompt or a menu's first choice, and "" ends a list."""
    try:
        return original(*args)
    except EOFError:
        if (answer := next(answers, None)) is None:
            raise
        return answer


def _register_at_exit(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Drop a script's exit handler, which may save the untrained model long after its guard has gone."""
    is_scripts = is_users(sys._getframe(2).f_code.co_filename)
    return function if is_scripts else original(function, *args, **kwargs)


@contextmanager
def _children_print_to_stderr() -> Iterator[None]:
    """Redirect descriptor 1, which compiled code and child processes write to whatever `sys.stdout` is."""
    if sys.__stdout__ is None or sys.__stdout__.closed:
        yield
        return
    sys.__stdout__.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.__stdout__.flush()
        os.dup2(saved, 1)
        os.close(saved)


started_by: WeakKeyDictionary[threading.Thread, threading.Thread] = WeakKeyDictionary()
"""For each thread that the user's code started, at any depth, the thread in which that code was run."""


@contextmanager
def ending_threads() -> Iterator[None]:
    """Raise SystemExit in the threads that this block starts, when it ends. A waiting one gets it when it wakes."""
    owner, started = threading.current_thread(), list[threading.Thread]()

    def start(original: Any, thread: threading.Thread) -> None:
        parent = threading.current_thread()
        if (parent is owner or parent in started) and thread.ident is None:
            thread.daemon = True  # One that never wakes must not keep the process alive.
            started_by[thread] = owner
            started.append(thread)
        original(thread)

    try:
        with replaced(threading.Thread, "start", start):
            yield
    finally:
        for thread in started:
            if thread.ident and thread.is_alive():
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
