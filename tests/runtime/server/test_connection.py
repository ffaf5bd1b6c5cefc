"""Clients that stop reading."""

import asyncio
import socket
import threading
import time
from contextlib import contextmanager

import pytest
from starlette.responses import Response, StreamingResponse

from kvport.server import limits, listener
from servers import wait_until

pytestmark = pytest.mark.slow

SIZE = 1 << 20


async def endless():
    while True:
        yield bytes(1 << 14)
        await asyncio.sleep(0)


@contextmanager
def asking(path):
    """A server with small buffers, its thread, and a client that has sent it a request."""

    async def app(scope, receive, send):
        if scope["type"] == "http":
            await (StreamingResponse(endless()) if path == "/stream" else Response(bytes(SIZE)))(scope, receive, send)

    server = listener.create_server(app)
    with listener.listen("127.0.0.1", 0) as bound, socket.socket() as client:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 14)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 14)
        thread = threading.Thread(target=server.run, args=([bound],), daemon=True)
        thread.start()
        client.connect(bound.getsockname())
        client.sendall(f"GET {path} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n".encode())
        client.recv(1)
        yield server, thread, client
        server.should_exit = True
        client.close()
        thread.join(20)


@pytest.mark.parametrize("path", ["/stream", "/whole"])
def test_one_that_never_reads_is_dropped(path, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.5)
    with asking(path) as (server, _, _):
        wait_until(lambda: not server.server_state.connections and not server.server_state.tasks, 20)


def test_it_does_not_hold_up_a_shutdown():
    with asking("/stream") as (server, thread, _):
        server.should_exit = True
        thread.join(limits.STALL_SECONDS / 2)
        assert not thread.is_alive()


def test_one_that_reads_slowly_gets_everything(monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 1)
    received = 0
    with asking("/whole") as (_, _, client):
        while data := client.recv(1 << 14):
            received += len(data)
            time.sleep(0.025)
    assert received > SIZE
