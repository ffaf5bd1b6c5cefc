"""The socket, and the life of the process that answers on it."""

import ipaddress
import os
import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from kvport.errors import KvportError
from kvport.server.connection import Connection
from kvport.server.limits import HEADER_BYTES, SHUTDOWN_SECONDS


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
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise KvportError(f"Cannot listen on {host}:{port}: {reason}. Choose another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # A token should not wait for the next.
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(app: ASGIApp) -> uvicorn.Server:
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
