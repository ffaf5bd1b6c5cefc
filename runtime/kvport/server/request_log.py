"""Logs and counts each request. Neither the line nor the count holds any text that a client sent."""

import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvport.server.errors import CLIENT_GONE
from kvport.server.metrics import Metrics
from kvport.server.worker import Job

JOB = "kvport.job"
"""The key under which a request's scope has its job."""

_METHODS = ("GET", "POST", "HEAD", "OPTIONS", "PUT", "PATCH", "DELETE")
_ADDRESS_CHARACTERS = frozenset("0123456789abcdefABCDEF.:")
_WAITING_LINES = 10_000
_FLUSH_SECONDS = 2

_logger = logging.getLogger("kvport.server")


class LogRequests:
    """ASGI middleware. It names the route and not the path, so that clients can add no text and no metric series."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), CLIENT_GONE

        async def noting_status(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                self._metrics.requests.labels(_route(scope), status).inc()
            await send(message)

        try:
            await self._app(scope, receive, noting_status)
        finally:
            _logger.info(_line(scope, status, started))


def _route(scope: Scope) -> str:
    return getattr(scope.get("route"), "path", "other")


def _line(scope: Scope, status: int, started: float) -> str:
    address = scope["client"][0] if scope.get("client") else ""  # A proxy may have forwarded any text.
    fields: dict[str, object] = {
        "client": address[:45] if address and _ADDRESS_CHARACTERS.issuperset(address) else "-",
        "method": scope["method"] if scope["method"] in _METHODS else "other",
        "route": _route(scope),
        "status": status,
    }
    job: Job | None = scope.get(JOB)
    if job is not None:
        if status == 200 and (job.failure or not job.finished):  # A stream sends its status before it can fail.
            fields["status"] = job.failure.status if job.failure else CLIENT_GONE
        fields |= {f"{kind}_tokens": count for kind, count in job.usage()._asdict().items()}
        if job.first_token_at is not None:
            fields["first_token_seconds"] = f"{job.first_token_at - started:.3f}"
    fields["seconds"] = f"{time.perf_counter() - started:.3f}"
    return " ".join(f"{name}={value}" for name, value in fields.items())


class _NonBlockingHandler(logging.Handler):
    """Writes from a thread of its own, and drops lines once too many wait: a pipe that no one reads stops nothing."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._lines: queue.Queue[str | None] = queue.Queue(_WAITING_LINES)
        self._writer = threading.Thread(target=self._write, args=(descriptor,), name="kvport-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(self.format(record))

    def finish(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(_FLUSH_SECONDS)

    def _write(self, descriptor: int) -> None:
        # Not through sys.stderr: Python aborts at exit if a blocked thread holds that stream's lock.
        while (line := self._lines.get()) is not None:
            with suppress(OSError):
                os.write(descriptor, f"{line}\n".encode(errors="backslashreplace"))


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Send the requests' lines, and uvicorn's warnings, to standard error."""
    handler = _NonBlockingHandler(sys.__stderr__.fileno() if sys.__stderr__ else -1)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    loggers = (_logger, logging.getLogger("uvicorn"))
    _logger.setLevel(logging.INFO)
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        handler.finish()
