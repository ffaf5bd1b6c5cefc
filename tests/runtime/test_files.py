"""No output replaces someone's work, and no hidden folder outlives the next writer."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kvport.errors import KvportError
from kvport.files import require_safe_output, written_whole

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("checkpoints/nanogpt-char/ckpt.pt", "a PyTorch checkpoint"),
        ("checkpoints/nanogpt-char/meta.pkl", "a pickle"),
        ("checkpoints/rtn-int8/base/model.safetensors", "a safetensors file"),
        ("formats/version-1.onnx", "an ONNX model"),
    ],
)
def test_weights_are_known_under_any_name_and_through_a_link(file, kind, tmp_path):
    (tmp_path / "link.txt").symlink_to(shutil.copyfile(DATA / file, tmp_path / "out.txt"))
    for name in ("out.txt", "link.txt"):
        with pytest.raises(KvportError, match=kind):
            require_safe_output(tmp_path / name)


def test_the_weights_beside_a_large_model(tmp_path):
    shutil.copyfile(DATA / "formats/version-1.onnx", tmp_path / "model.onnx")
    (tmp_path / "model.onnx_data").write_bytes(bytes(64))
    with pytest.raises(KvportError, match="a model's weights"):
        require_safe_output(tmp_path / "model.onnx_data")


def test_an_input_is_refused_and_an_earlier_output_is_not(tmp_path):
    for name in ("in.txt", "out.txt"):
        (tmp_path / name).write_text("text")
    (tmp_path / "same.txt").hardlink_to(tmp_path / "in.txt")
    require_safe_output(tmp_path / "out.txt", tmp_path / "in.txt", None, "-")
    with pytest.raises(KvportError, match="it is the input"):
        require_safe_output(tmp_path / "same.txt", None, tmp_path / "in.txt")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows keeps a killed writer's folder")
def test_a_killed_writers_folder_goes_and_a_live_ones_stays(tmp_path):
    code = (
        "import sys\nfrom kvport.files import written_whole\nwith written_whole(sys.argv[1]) as draft:\n"
        " draft.write_text('half'); print(flush=True); sys.stdin.read()"
    )
    (tmp_path / ".kvport-notes").mkdir()

    def write():
        with written_whole(tmp_path / "other") as draft:
            draft.write_text("whole")
        return len(list(tmp_path.glob(".kvport-*")))

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "model.onnx"], **pipes) as writer:
        writer.stdout.readline()
        assert write() == 2
        writer.kill()
    assert write() == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == [".kvport-notes", "other"]
