"""The listings that KVPORT_DEBUG writes."""

import re

from graphs import WithHead
from kvport_exporter import export


def test_the_graph_is_written_after_each_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("KVPORT_DEBUG", str(tmp_path / "graphs"))
    export(WithHead(lambda m, x, _: m.layer(x.cumsum(1))), tmp_path / "model.onnx", tokenizer="none", context=20)
    graphs = {
        path.stem.partition("-")[2]: path.read_text(encoding="utf-8")
        for path in sorted((tmp_path / "graphs").iterdir())
    }
    assert list(graphs) == ["traced", "state", "cache", "state-layout", "last-positions"]
    assert re.search(r"%2: \[B, T, 16\] = Cumsum\(x=%1, axis=1\)  # cumsum at test_printing.py:\d+", graphs["traced"])
    assert "RunningSum" in graphs["state"] and "Cumsum" not in graphs["state"]
