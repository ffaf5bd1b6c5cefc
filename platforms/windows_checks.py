"""Check what differs on Windows: arguments, pipes, encodings, ports, and files that are open or mapped.

    platforms/windows.sh platforms/windows_checks.py FOLDER [UNITTEST_ARGUMENT...]

FOLDER holds the files of `files.py`.
"""

import shutil
import socket
import subprocess
import sys
import tempfile
import unittest
from contextlib import chdir
from pathlib import Path
from subprocess import PIPE

TEXT = "é日本ж"
KVPORT = [sys.executable, "-m", "kvport"]
ECHO = ["run", "model.onnx", "--max-new-tokens", "0"]
TRAINING_SCRIPT = """
import contextlib, os, pathlib, torch

model = torch.nn.Sequential(torch.nn.Embedding(256, 16), torch.nn.Linear(16, 256))
model.load_state_dict(torch.load("ckpt.pt"))
for damage in (
    lambda: torch.save({}, "ckpt.pt"),
    lambda: open("notes.txt", "w").close(),
    lambda: open("NOTES.TXT", "w").close(),
    lambda: open(os.path.abspath("notes.txt").replace(os.sep, "/"), "w").close(),
    lambda: os.truncate("notes.txt", 0),
    lambda: os.remove("notes.txt"),
    lambda: pathlib.Path("new.txt").write_text("new"),
    lambda: os.replace("new.txt", "notes.txt"),
):
    with contextlib.suppress(PermissionError):
        damage()
ids = torch.randint(256, (2, 9))
torch.nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
"""


class InFolder(unittest.TestCase):
    """Runs each check in a new folder, whose name is in no Windows code page."""

    def setUp(self) -> None:
        self.enterContext(chdir(self.enterContext(tempfile.TemporaryDirectory(TEXT, ignore_cleanup_errors=True))))

    def assert_folder_holds(self, *names: str) -> None:
        self.assertEqual(sorted(str(path) for path in Path().rglob("*")), sorted(names))


class CommandLine(InFolder):
    def setUp(self) -> None:
        super().setUp()
        shutil.copy(FILES / "llama-fp32.onnx", "model.onnx")

    def kvport(self, *arguments: str, typed: str = "", status: int = 0) -> tuple[str, str]:
        """Run a command, and return its output and its messages, which both have to be UTF-8."""
        done = subprocess.run([*KVPORT, *arguments], input=typed.encode(), capture_output=True, timeout=300)
        self.assertEqual(done.returncode, status, done.stderr)
        return done.stdout.decode(), done.stderr.decode()

    def test_arguments_arrive_as_typed(self) -> None:
        for prompt in (f"~/costs $$5, 10%% of %OS% {TEXT}", "*.onn?"):
            self.assertEqual(self.kvport(*ECHO, "--prompt", prompt)[0].removesuffix("\n"), prompt)

    def test_piped_text_keeps_its_characters_and_line_ends(self) -> None:
        self.assertEqual(self.kvport(*ECHO, typed=f"{TEXT}\nb")[0].removesuffix("\n"), f"{TEXT}\nb")

    def test_a_message_names_a_missing_file(self) -> None:
        self.assertIn(f"{TEXT}.onnx", self.kvport("check", f"{TEXT}.onnx", status=1)[1])

    def test_a_busy_port_is_named(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as busy:
            port = str(busy.getsockname()[1])
            _, message = self.kvport("serve", "model.onnx", "--port", port, status=1)
        self.assertIn(port, message)
        self.assertIn("in use", message)

    def test_a_closed_pipe_ends_the_command_quietly(self) -> None:
        command = [*KVPORT, "run", "model.onnx", "--prompt", "a", "--max-new-tokens", "200"]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=PIPE, stderr=PIPE) as process:
            process.stdout.close()
            self.assertNotRegex(process.stderr.read().decode(), "Error|Exception")
        self.assertEqual(process.returncode, 1)


class Export(InFolder):
    def test_a_tensor_that_is_kept_on_disk_leaves_nothing_behind(self) -> None:
        from torch import nn

        from kvport_exporter import export

        model = nn.Sequential(nn.Embedding(256, 1024), nn.Linear(1024, 256)).eval()  # 2**18 values each.
        for precision in ("int8", "fp32"):  # The second replaces the first.
            export(model, "model.onnx", precision=precision, calibration="none", tokenizer="bytes", context=32)
            self.assert_folder_holds("model.onnx")

    def test_a_script_cannot_change_earlier_files(self) -> None:
        import torch

        from kvport_exporter import export

        torch.save(torch.nn.Sequential(torch.nn.Embedding(256, 16), torch.nn.Linear(16, 256)).state_dict(), "ckpt.pt")
        Path("notes.txt").write_text("earlier")
        Path("train.py").write_text(TRAINING_SCRIPT)
        before = {path.name: path.read_bytes() for path in Path().iterdir()}
        export("train.py", "model.onnx", tokenizer="bytes", context=32)
        self.assertEqual({name: Path(name).read_bytes() for name in before}, before)
        self.assert_folder_holds(*before, "model.onnx")


if __name__ == "__main__":
    FILES = Path(sys.argv.pop(1)).resolve()
    unittest.main(verbosity=2)
