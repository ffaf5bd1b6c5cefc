"""The manual's decode loop for ONNX Runtime alone runs every kind of file."""

import re
import shutil
from pathlib import Path

import pytest

import kvport
from state_files import FIXED, HYBRID, greedy, write_state_file

ROOT = Path(__file__).parents[3]


def tokens_of_the_loop(folder, monkeypatch):
    page = (ROOT / "docs" / "file-format.md").read_text(encoding="utf-8").partition("## Other state")[2]
    monkeypatch.chdir(folder)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    return names["tokens"][3:]


@pytest.mark.parametrize("parts", [FIXED, HYBRID], ids=["fixed", "hybrid"])
def test_it_drives_every_kind_of_state(parts, tmp_path, monkeypatch):
    write_state_file(tmp_path / "model.onnx", parts)
    assert tokens_of_the_loop(tmp_path, monkeypatch) == greedy([5, 17, 20], 20, parts)


@pytest.mark.parametrize("path", sorted((ROOT / "tests/data/formats").glob("*.onnx")), ids=lambda path: path.name)
def test_it_drives_each_released_format(path, tmp_path, monkeypatch):
    shutil.copy(path, tmp_path / "model.onnx")
    expected = kvport.load(path).generate(
        [5, 17, 20], temperature=0, max_new_tokens=20, ignore_eos=True, speculate=False
    )
    assert tokens_of_the_loop(tmp_path, monkeypatch) == expected.token_ids
