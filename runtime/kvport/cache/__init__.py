"""The state that sequences carry from pass to pass."""

from kvport.backend.session import Session
from kvport.cache.base import Cache
from kvport.cache.recomputation import Recomputation
from kvport.cache.slots import KeyValueCache


def open_cache(session: Session) -> Cache:
    return KeyValueCache(session) if session.manifest.cached else Recomputation(session)
