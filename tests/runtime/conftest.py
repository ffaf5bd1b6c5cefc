import pytest

import kvport.model
from kvport.decode.factory import EngineFactory
from toy import ToyCache, chaotic, toy_session


@pytest.fixture
def toy():
    """Makes a `Model` of a scoring function. Its `passes` are those of the session."""

    def make(scorer=chaotic, **facts):
        session = toy_session(scorer, **facts)
        model = kvport.model.Model(EngineFactory(session, ToyCache))
        model.passes = session.passes
        return model

    return make
