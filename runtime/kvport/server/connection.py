"""A client's connection, which is dropped when the client stops sending its headers or reading its answer."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from kvport.server import limits

_CHECK_SECONDS = 0.5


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
        unsent = self.transport.get_write_buffer_size()
        stalled = 0 if unsent < unsent_before else stalled
        if stalled >= (limits.SHUTDOWN_STALL_SECONDS if self._leaving else limits.STALL_SECONDS):
            self.transport.abort()
        else:
            self._watch = self.loop.call_later(_CHECK_SECONDS, self._check, unsent, stalled + _CHECK_SECONDS)

    def _stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.cancel()
