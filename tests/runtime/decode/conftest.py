import pytest

import kvport.model
from toy import ToyCache, chaotic, toy_session


@pytest.fixture
def toy(monkeypatch):
    """Makes a `Model` of a scoring function. Its `passes` are those of the session."""
    monkeypatch.setattr(kvport.model, "open_cache", ToyCache)

    def make(scorer=chaotic, **facts):
        session = toy_session(scorer, **facts)
        model = kvport.model.Model(session)
        model.passes = session.passes
        return model

    return make
