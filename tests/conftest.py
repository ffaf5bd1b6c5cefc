import os
from functools import cache
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["KVPORT_STRICT"] = "1"

CASES = Path(__file__).parent / "data" / "checkpoints"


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
