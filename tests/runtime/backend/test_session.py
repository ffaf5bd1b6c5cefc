"""A loaded file, and what may happen to it or to its process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kvport
from kvport.backend import session
from kvport.format.model_file import open_model_file
from kvport.format.sealing import seal

FORMATS = Path(__file__).parents[2] / "data" / "formats"
OVERWRITTEN = """
import sys, kvport
model = kvport.load(sys.argv[1])
right = model.logits([4, 5, 6])
for contents in (b"", bytes(200_000)):
    open(sys.argv[1], "wb").write(contents)
    assert (model.logits([4, 5, 6]) == right).all()
"""
FORKED = """
import os, signal, sys, time, kvport
model = kvport.load(sys.argv[1], threads=3)
right = model.generate("3 belsa " * 5, temperature=0, max_new_tokens=9).text
time.sleep(1)  # Until ONNX Runtime's threads stop spinning, and wait.
if not os.fork():
    signal.alarm(60)
    assert model.generate("3 belsa " * 5, temperature=0, max_new_tokens=9).text == right
    del model
    sys.exit(7)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
"""


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(FORMATS / "version-1.onnx", tmp_path))


@pytest.mark.parametrize("has_fast_hash", [False, True])
@pytest.mark.parametrize("which", [0, -1])
def test_one_flipped_bit_in_the_weights_is_refused(path, has_fast_hash, which):
    file = open_model_file(path)
    first, last = file.manifest.weights[0], file.manifest.weights[-1]
    if has_fast_hash:
        seal(path, file.graph_end, last.offset + last.length, file.manifest)
    kvport.load(path)
    contents = bytearray(path.read_bytes())
    contents[[first.offset, last.offset + last.length - 1][which]] ^= 1
    path.write_bytes(contents)
    with pytest.raises(kvport.ModelFileError, match="is damaged"):
        kvport.load(path)


def test_a_file_that_changes_while_it_loads_is_refused(path, monkeypatch):
    create = session._create

    def replaced_meanwhile(*arguments):
        Path(shutil.copy(path, path.with_name("new.onnx"))).replace(path)
        return create(*arguments)

    monkeypatch.setattr(session, "_create", replaced_meanwhile)
    with pytest.raises(kvport.ModelFileError, match="changed while"):
        kvport.load(path)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
def test_writing_over_a_loaded_file_changes_nothing(path):
    assert subprocess.run([sys.executable, "-c", OVERWRITTEN, path]).returncode == 0


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_generates_and_exits(path):
    assert subprocess.run([sys.executable, "-c", FORKED, path]).returncode == 0
