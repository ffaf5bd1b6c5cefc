"""Fixtures for all tests: exported files, and a check that no export hid a bug."""

import json
import logging
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The tests are for the CPU. `make gpu` is for a card.

CASES = Path(__file__).parent / "data" / "checkpoints"


@pytest.fixture(scope="session", autouse=True)
def bugs_logged():
    """Gives the tracebacks that the exporter has logged since the last call. A file also collects a forked child's."""
    logger = logging.getLogger("kvport_exporter.errors")
    with tempfile.TemporaryFile("a+", encoding="utf-8") as log:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler := logging.StreamHandler(log))

        def take():
            log.seek(0)
            text = log.read()
            log.seek(0)
            log.truncate()
            return text

        yield take
        logger.removeHandler(handler)


@pytest.fixture(autouse=True)
def no_bug_was_hidden(bugs_logged):
    """An export steps down past a bug of ours, in the tests as for a user. The test then fails here."""
    yield
    if tracebacks := bugs_logged():
        pytest.fail(tracebacks, pytrace=False)


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Export a reference case or a hub model, once for each set of options."""

    @cache
    def export_once(name, **options):
        from kvport_exporter import export

        case = CASES / name
        if (case / "base").is_dir():
            options["base_model"] = case / "base"
        path = tmp_path_factory.mktemp("exported") / "model.onnx"
        export(case if case.is_dir() else name, path, **options)
        return path

    return export_once


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    """A tiny trained transformers model, given a chat template and a longer context."""
    from servers import TEMPLATE

    folder = shutil.copytree(CASES / "gptq-int4" / "base", tmp_path_factory.mktemp("chat") / "source")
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
    import kvport.model
    from toy import ToyEngines, chaotic, toy_session

    def make(scorer=chaotic, **facts):
        session = toy_session(scorer, **facts)
        model = kvport.model.Model(ToyEngines(session))
        model.passes = session.passes
        return model

    return make
