import json
import shutil
from pathlib import Path

import pytest

import kvport_exporter
from servers import TEMPLATE

BASE = Path(__file__).parents[2] / "data" / "checkpoints" / "gptq-int4" / "base"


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
    kvport_exporter.export(chat_folder, path := chat_folder.with_name("tiny.onnx"))
    return path
