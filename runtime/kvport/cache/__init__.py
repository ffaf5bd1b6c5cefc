"""Keeps the KV cache, and every other state that sequences carry from one forward pass to the next."""

from kvport.backend.session import Session
from kvport.cache.base import Cache
from kvport.cache.no_cache import NoCache
from kvport.cache.state_cache import StateCache


def open_cache(session: Session) -> Cache:
    """Open an empty cache of the kind that the session's file needs."""
    return StateCache(session) if session.manifest.cached else NoCache(session)
