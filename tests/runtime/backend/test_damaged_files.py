"""Seeded damage to a file is refused with our own error or is harmless, in bounded memory and time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[2]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
@pytest.mark.parametrize("name", ["version-1-int8.onnx", "version-2.onnx"])
def test_damaged_bytes_and_manifests(name, tmp_path):
    arguments = [TESTS / "damaged_files.py", TESTS / "data" / "formats" / name, tmp_path / "m.onnx", "0", "200"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout, done.stderr.split()[-1]) == (0, "", "199"), done.stderr[-2000:]
