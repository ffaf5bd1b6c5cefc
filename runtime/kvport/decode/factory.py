"""Puts engines together, for the library, the server and batch jobs alike."""

import os
from typing import Any, Self

from kvport.backend.session import Session, start_sessions
from kvport.cache import open_cache
from kvport.cache.base import Cache
from kvport.cache.prefixes import PREFIX_BYTES
from kvport.cache.self_test import require_sound_machine
from kvport.decode.draft_model import DraftModel, require_compatible_draft
from kvport.decode.engine import BATCH_SIZE, Engine
from kvport.decode.speculation import DraftSpeculator


class EngineFactory:
    """A loaded file and any draft model. Threads may share it, and each makes an engine of its own."""

    def __init__(self, session: Session, *, draft: Session | None = None, batch_size: int = BATCH_SIZE) -> None:
        self.session = session
        self.info = session.manifest
        self.device = session.device
        self.notices = [*session.notices, *(f"The draft: {notice}" for notice in (draft.notices if draft else ()))]
        self._draft = draft
        self._batch_size = batch_size

    @classmethod
    def load(cls, path: str | os.PathLike[str], draft: str | os.PathLike[str] | None = None, **placement: Any) -> Self:
        """Load a file. It takes the arguments of `kvport.load`."""
        return cls.when_loaded(*start_sessions(path, draft, **placement))

    @classmethod
    def when_loaded(cls, session: Session, draft: Session | None = None) -> Self:
        """Wait for sessions that are still loading, and run their self-tests."""
        if draft is not None:
            require_compatible_draft(session.file.manifest, draft.file.manifest, str(draft.file.path))
        for each in filter(None, (session, draft)):
            each.wait()
            require_sound_machine(each)
        return cls(session, draft=draft)

    def new_cache(self, session: Session | None = None) -> Cache:
        """Open an empty cache for the model, or for the draft model's session."""
        return open_cache(session or self.session)

    def new_engine(self, batch_size: int | None = None, prefix_bytes: int = PREFIX_BYTES) -> Engine:
        """Make an engine with caches of its own. `prefix_bytes` limits its prefix cache."""
        speculator = DraftSpeculator(self.info, DraftModel(self.new_cache(self._draft))) if self._draft else None
        batch_size = batch_size or self._batch_size
        return Engine(
            self.new_cache(), self.info, batch_size=batch_size, prefix_bytes=prefix_bytes, speculator=speculator
        )
