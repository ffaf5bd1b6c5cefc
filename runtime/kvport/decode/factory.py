"""Where an engine is put together, for the library, the server and batch jobs alike."""

import os
from collections.abc import Callable
from typing import Any, Self

from kvport.backend.session import Session
from kvport.cache import open_cache
from kvport.cache.base import Cache
from kvport.cache.prefixes import PREFIX_BYTES
from kvport.decode.engine import BATCH_SIZE, Engine


class EngineFactory:
    """A loaded file. Threads may share it, and each engine that it makes is for one of them."""

    def __init__(self, session: Session, open_cache: Callable[[Session], Cache] = open_cache) -> None:
        self.session = session
        self.info = session.manifest
        self.device = session.device
        self.notices = list(session.notices)
        self._open_cache = open_cache

    @classmethod
    def load(cls, path: str | os.PathLike[str], **placement: Any) -> Self:
        """Takes the arguments of `kvport.load`."""
        return cls(Session(path, **placement))

    def new_cache(self) -> Cache:
        return self._open_cache(self.session)

    def new_engine(self, batch_size: int = BATCH_SIZE, prefix_bytes: int = PREFIX_BYTES) -> Engine:
        return Engine(self.new_cache(), self.info, batch_size=batch_size, prefix_bytes=prefix_bytes)
