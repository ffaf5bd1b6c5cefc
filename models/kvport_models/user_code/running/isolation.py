"""Runs a job that involves the user's code in a child process, where the kernel keeps it from their files.

The job's process is the first of a PID namespace, so every thread and process that it starts ends with it. It is
forked, which costs no second import of torch, and lets the job use any object of the caller's.

    caller  ->  child: enters the namespaces, and waits  ->  grandchild: enters a view of the files, and runs the job
"""

import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from kvport_common.errors import KvportError
from kvport_models.options import LoadOptions
from kvport_models.tokenizers import names_code
from kvport_models.user_code.running.audit_hook import run_guarded
from kvport_models.user_code.running.overlays import Overlays, call_libc, enter_namespaces

Result = TypeVar("Result")
Listener = Callable[[Any], None]

_PR_SET_PDEATHSIG = 1
_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dxg")

overlays: Overlays | None = None
"""Set in the job's process, and nowhere else."""


def runs_user_code(source: object, options: LoadOptions) -> bool:
    """Return whether loading this source runs Python source that the user named."""
    is_script = isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".py"
    return bool(is_script or options.script or options.model or names_code(options.tokenizer))


def isolated(job: Callable[[Listener], Result], listener: Listener, writable: Sequence[Path] = ()) -> Result:
    """Return `job(listener)`, or raise what it raises. Only what it writes in the folders `writable` lasts.

    The result and the messages to `listener` must be picklable. Where the system offers no isolation, the job runs in
    this process, under an audit hook.
    """
    if overlays is None and can_fork():
        with tempfile.TemporaryDirectory(prefix="kvport-script-", ignore_cleanup_errors=True) as scratch:
            receiving, sending = Pipe(duplex=False)
            with receiving, _forked(lambda: _run_job(job, sending.send, Path(scratch), writable)) as exit_code:
                sending.close()
                kind, value = _last_message(receiving.recv, listener)
            if kind == "returned":
                return value
            if kind == "raised":
                raise value[0] from ChildProcessError(value[1])
            if kind == "started":
                raise KvportError(_sudden_end(exit_code.result()))
    return job(listener) if overlays else run_guarded(job, listener, writable)


def can_fork() -> bool:
    """Return whether the job can be isolated: only on Linux, and only before a GPU driver has started."""
    if sys.platform != "linux" or not os.path.isdir("/proc/self/fd"):
        return False
    return not any(os.path.realpath(entry).startswith(_GPU_DEVICES) for entry in os.scandir("/proc/self/fd"))


def _last_message(receive: Callable[[], tuple[str, Any]], listener: Listener) -> tuple[str | None, Any]:
    """Pass on the job's messages until it ends. With no message at all, isolation could not be set up."""
    kind, value = None, None
    with suppress(EOFError):
        while kind not in ("returned", "raised"):
            message = receive()
            if message[0] == "message":
                listener(message[1])
            else:
                kind, value = message
    return kind, value


def _sudden_end(exit_code: int) -> str:
    if exit_code <= 128 or exit_code - 128 not in list(signal.Signals):
        return f"Your code ended the process that it ran in, with exit status {exit_code}."
    cause = signal.Signals(exit_code - 128).name
    guess = " The system does that when memory runs out." if cause == "SIGKILL" else ""
    return f"The process that ran your code was ended by {cause}.{guess}"


@contextmanager
def _forked(run: Callable[[], None]) -> Iterator[Future[int]]:
    """Call `run` in new namespaces, and yield its exit code to come. Its processes have all ended after the block."""
    child: Future[int] = Future()
    exit_code: Future[int] = Future()

    def fork_and_wait() -> None:
        """A new thread forks, because OpenMP hangs in the child of a thread that has used it."""
        try:
            if (pid := os.fork()) == 0:
                _supervise(run)
        except OSError as error:
            return child.set_exception(error)
        child.set_result(pid)
        status = 0
        with suppress(ChildProcessError):  # The caller ignores SIGCHLD.
            status = os.waitpid(pid, 0)[1]
        exit_code.set_result(os.waitstatus_to_exitcode(status))

    for stream in filter(None, (sys.stdout, sys.stderr)):  # Or the child would write out their buffers again.
        stream.flush()
    threading.Thread(target=fork_and_wait, daemon=True).start()
    pid = child.result()
    try:
        yield exit_code
    finally:
        if not exit_code.done():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        exit_code.result()


def _supervise(run: Callable[[], None]) -> NoReturn:
    """In the child: start the job's process, kill it on SIGTERM, and exit as it does."""
    exit_code = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        enter_namespaces()
        call_libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
        # A fork has lost the threads of `tokenizers`. The library sees to that, unless this variable insists on them.
        if os.environ.get("TOKENIZERS_PARALLELISM", "").lower() not in ("false", "0"):
            os.environ.pop("TOKENIZERS_PARALLELISM", None)
        if (pid := os.fork()) == 0:
            call_libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            run()
        else:
            while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
                if signal.sigwait({signal.SIGTERM, signal.SIGCHLD}) == signal.SIGTERM:
                    os.kill(pid, signal.SIGKILL)
            exit_code = os.waitstatus_to_exitcode(ended[1])
    finally:
        os._exit(exit_code if exit_code >= 0 else 128 - exit_code)  # A signal is reported as a shell does.


def _run_job(job: Callable[[Listener], Any], send: Listener, scratch: Path, writable: Sequence[Path]) -> None:
    """In the grandchild: run the job, and send its outcome. The caller's streams may need the caller's threads."""
    global overlays
    overlays = Overlays(scratch)
    overlays.enter(writable)
    stream = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    sys.stdout = sys.stderr = sys.__stdout__ = sys.__stderr__ = stream  # type: ignore[misc]
    os.dup2(2, 1)
    send(("started", None))
    try:
        outcome = "returned", job(lambda message: send(("message", message)))
    except BaseException as error:
        outcome = "raised", (_picklable(error), traceback.format_exc())
    with suppress(OSError, ValueError):
        stream.flush()
    send(outcome)


def _picklable(error: BaseException) -> BaseException:
    """Return the error, or else one of its nearest base class that survives pickling with the same message."""
    for kind in type(error).__mro__:
        with suppress(Exception):
            copy: BaseException = pickle.loads(pickle.dumps(error if kind is type(error) else kind(str(error))))
            if str(copy) == str(error):
                return copy
    return RuntimeError(str(error))
