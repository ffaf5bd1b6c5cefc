import json
import shutil
from pathlib import Path

import pytest

import kvport.model
from kvport.decode.factory import EngineFactory
from servers import TEMPLATE
from toy import ToyCache, chaotic, toy_session

BASE = Path(__file__).parents[1] / "data" / "checkpoints" / "gptq-int4" / "base"


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    """A tiny trained transformers model, given a chat template and a longer context."""
    folder = shutil.copytree(BASE, tmp_path_factory.mktemp("chat") / "source")
    (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1024}), encoding="utf-8")
    return folder


@pytest.fixture(scope="session")
def chat_model(chat_folder):
    import kvport_exporter

    kvport_exporter.export(chat_folder, path := chat_folder.with_name("tiny.onnx"))
    return path


@pytest.fixture
def toy():
    """Makes a `Model` of a scoring function. Its `passes` are those of the session."""

    def make(scorer=chaotic, **facts):
        session = toy_session(scorer, **facts)
        model = kvport.model.Model(EngineFactory(session, ToyCache))
        model.passes = session.passes
        return model

    return make
