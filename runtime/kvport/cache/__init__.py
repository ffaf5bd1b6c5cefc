"""The state that sequences carry from pass to pass."""

from kvport.backend.session import Session
from kvport.cache.base import Cache
from kvport.cache.recomputation import Recomputation
from kvport.cache.slots import StateCache


def open_cache(session: Session) -> Cache:
    return StateCache(session) if session.manifest.cached else Recomputation(session)
