"""Opens the listening socket, and runs uvicorn on it with time limits on its connections."""

import asyncio
import errno
import ipaddress
import signal
import socket
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from kvport.server import limits
from kvport.server.limits import HEADER_BYTES, SHUTDOWN_SECONDS
from kvport_common.errors import KvportError

_CHECK_SECONDS = 0.5
# On Windows, `os.strerror` has no words for a socket's errors.
_REASONS = {
    errno.EADDRINUSE: "the port is already in use",
    errno.EACCES: "the port is reserved, or needs more rights",
    errno.EADDRNOTAVAIL: "that is no address of this machine",
}


def resolve(host: str) -> str:
    """Find the address to listen on. A name stands for its IPv4 address."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return str(socket.getaddrinfo(host or "0.0.0.0", None, family)[0][4][0])
    except (OSError, UnicodeError, TypeError) as error:
        raise KvportError(f"Cannot listen on {host}: no such host. Choose another --host.") from error


def require_loopback(address: str) -> None:
    """Refuse to open a server that has no key to other machines."""
    if ipaddress.ip_address(address).is_loopback:
        return
    raise KvportError(
        f"Anyone who can reach {address} could use this model. Set --api-key or KVPORT_API_KEY, or add --no-api-key."
    )


def listen(host: str, port: int) -> socket.socket:
    """Bind a socket to the address, or say why that cannot be done."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = _REASONS.get(error.errno or 0) or error.strerror or error
        raise KvportError(f"Cannot listen on {host}:{port}: {reason}. Choose another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # A token should not wait for the next.
    return listener


def url_of(listener: socket.socket) -> str:
    """Return the URL at which the socket listens."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(app: ASGIApp) -> uvicorn.Server:
    """Configure uvicorn for the app."""
    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        proxy_headers=False,  # Its default would let any local process choose its address.
        h11_max_incomplete_event_size=HEADER_BYTES,
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)


def stop_on_signals(server: uvicorn.Server) -> None:
    """Make SIGTERM and Ctrl-C a clean exit. Uvicorn raises the signal again once the last request is over."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))


class Connection(H11Protocol):
    """Adds two time limits to uvicorn's protocol, of which this variant limits the size of headers.

    uvicorn waits for a request's headers for ever. And closing a connection waits until all is sent, so one whose
    client never reads would keep its answer for ever.
    """

    _header_timer: asyncio.TimerHandle | None = None
    _watch: asyncio.TimerHandle | None = None
    _leaving = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # Any byte that the system does not take at once pauses writing.
        self._expect_request()

    def on_response_complete(self) -> None:
        self._expect_request()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check(-1, 0)

    def resume_writing(self) -> None:
        self._stop_watching()
        super().resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self._stop_watching()
        if self._header_timer is not None:
            self._header_timer.cancel()
        super().connection_lost(error)

    def shutdown(self) -> None:
        self._leaving = True
        super().shutdown()

    def _expect_request(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()
        self._header_timer = self.loop.call_later(limits.HEADER_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()

    def _check(self, unsent_before: int, stalled: float) -> None:
        """Drop the client once it has read nothing for too long, and otherwise look again later."""
        unsent = self.transport.get_write_buffer_size()
        stalled = 0 if unsent < unsent_before else stalled
        if stalled >= (limits.SHUTDOWN_STALL_SECONDS if self._leaving else limits.STALL_SECONDS):
            self.transport.abort()
        else:
            self._watch = self.loop.call_later(_CHECK_SECONDS, self._check, unsent, stalled + _CHECK_SECONDS)

    def _stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.cancel()
