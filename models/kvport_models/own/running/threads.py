"""Keeps track of the threads that the user's code starts, and ends them with it."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from kvport_models.own.running.patching import replaced

started_by: WeakKeyDictionary[threading.Thread, threading.Thread] = WeakKeyDictionary()
"""For each thread that the user's code started, at any depth, the thread in which that code was run."""


@contextmanager
def ending_threads() -> Iterator[None]:
    """Threads that this block starts get a SystemExit when it ends. One that is waiting gets it when it wakes."""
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
