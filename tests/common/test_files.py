"""No output replaces someone's work, and no hidden folder outlives the next writer."""

import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

from kvport_common.errors import KvportError
from kvport_common.files import require_safe_output, written_whole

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


def test_a_killed_writers_folder_goes_and_a_live_ones_stays(tmp_path):
    code = (
        "import sys, time\nfrom kvport_common.files import written_whole\n"
        "with written_whole(sys.argv[1]) as staged:\n"
        " staged.write_text('half'); print(flush=True); time.sleep(120)"
    )
    (tmp_path / ".kvport-notes").mkdir()

    def write():
        with written_whole(tmp_path / "other") as staged:
            staged.write_text("whole")
        return len(list(tmp_path.glob(".kvport-*")))

    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "model.onnx"], stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            assert write() == 2
        finally:
            writer.kill()
    assert write() == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == [".kvport-notes", "other"]


def test_a_mapping_that_only_a_traceback_holds_does_not_keep_the_hidden_folder(tmp_path, monkeypatch):
    """Windows deletes no file that is mapped."""
    mappings, remove = weakref.WeakSet(), shutil.rmtree
    monkeypatch.setattr(shutil, "rmtree", lambda *args, **more: None if mappings else remove(*args, **more))

    def fail():
        mappings.add(mapping := type("Mapping", (), {})())
        mapping.cycle = mapping
        raise KvportError("It failed.")

    with pytest.raises(KvportError, match="It failed"), written_whole(tmp_path / "model.onnx"):
        fail()
    assert not list(tmp_path.iterdir())


posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links, pipes and modes")


def write(path, beside=None):
    with written_whole(path) as staged:
        staged.write_text("new")
        if beside:
            staged.with_name(beside).write_text("more")


@posix
@pytest.mark.parametrize("exists", [True, False])
def test_a_link_stays_and_its_file_is_written(tmp_path, exists):
    (real := tmp_path / "runs" / "one.txt").parent.mkdir()
    if exists:
        real.write_text("old")
    (link := tmp_path / "latest.txt").symlink_to("runs/one.txt")
    write(link, beside="latest.txt_data")
    assert (link.is_symlink(), real.read_text(), (tmp_path / "latest.txt_data").read_text()) == (True, "new", "more")


@posix
def test_a_folder_is_written_through_a_link(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    with written_whole(tmp_path / "link", folder=True) as staged:
        (staged / "onnx").mkdir(parents=True)
        (staged / "onnx" / "model.onnx").write_text("new")
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "real/onnx/model.onnx").read_text()) == (True, "new")


@posix
def test_a_loop_of_links_is_an_error(tmp_path):
    (link := tmp_path / "link").symlink_to("link")
    with pytest.raises(KvportError, match="symbolic links"):
        write(link)
    assert link.is_symlink()


@posix
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_mode_and_passes_it_to_new_files_beside_it(tmp_path, mode):
    (file := tmp_path / "model.onnx").touch()
    file.chmod(mode)
    write(file, beside="model.onnx_data")
    assert [each.stat().st_mode & 0o777 for each in tmp_path.iterdir()] == [mode, mode]


@posix
def test_a_pipe_gets_the_bytes_of_one_file_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with pytest.raises(KvportError, match="several files"):
            write(pipe, beside="more")
        write(pipe)
        assert (reader.read(), pipe.is_fifo()) == (b"new", True)


@posix
def test_an_open_file_is_added_to(tmp_path):
    (log := tmp_path / "log").write_text("earlier ")
    with log.open("a") as stream:
        write(f"/dev/fd/{stream.fileno()}")
    assert log.read_text() == "earlier new"


@pytest.mark.skipif(os.name == "nt", reason="Windows takes .. out of a path before it follows links.")
def test_two_dots_after_a_link_lead_where_the_system_leads(tmp_path):
    (tmp_path / "far/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far/inner")
    (tmp_path / "out").write_bytes(b"another file")
    with written_whole(tmp_path / "link/../out") as staged:
        staged.write_bytes(b"new")
    assert [(tmp_path / name).read_bytes() for name in ("link/../out", "out")] == [b"new", b"another file"]
