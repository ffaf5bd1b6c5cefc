"""The state that sequences carry from pass to pass."""

from kvport.backend.session import Session
from kvport.cache.base import Cache
from kvport.cache.no_cache import NoCache
from kvport.cache.state_cache import StateCache


def open_cache(session: Session) -> Cache:
    return StateCache(session) if session.manifest.cached else NoCache(session)
