"""The command as a process: imports, pipes, signals and terminals."""

import errno
import io
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import click
import pytest

from kvport_cli import COMMANDS, extras, main
from kvport_cli.output.terminal import as_json, set_up_streams, write

KVPORT = [sys.executable, "-m", "kvport"]
MODEL = Path(__file__).parents[1] / "data" / "formats" / "version-1.onnx"
SECONDS = 120
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and devices")


def finished(command, **settings):
    return subprocess.run(command, capture_output=True, timeout=SECONDS, **settings)


@contextmanager
def endless_run():
    """A run that has begun to write. It is killed after a while, so that no read or wait can block for ever."""
    command = [*KVPORT, "run", MODEL, "--prompt", "3 ", "--max-new-tokens", "1000000000", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        (watchdog := threading.Timer(SECONDS, process.kill)).start()
        try:
            start = process.stdout.read(20)
            assert len(start) == 20 and b"\x1b" not in start
            yield process
        finally:
            watchdog.cancel()
            process.kill()


@pytest.mark.parametrize("command", [[], ["run"], ["chat"], ["analyze"], ["bench"], ["export"], ["serve"]])
def test_help_loads_no_heavy_library(command):
    done = finished([sys.executable, "-X", "importtime", "-m", "kvport", *command, "--help"], text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "click" in imported
    assert imported.isdisjoint({"onnxruntime", "torch", "numpy", "matplotlib", "fastapi", "huggingface_hub"})


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_needs_no_extra_and_has_examples_with_real_flags(cli, monkeypatch, name):
    for modules in extras.MODULES.values():
        monkeypatch.setitem(sys.modules, modules[0], None)
    text = cli.text(name, "--help")
    assert text.startswith(f"Usage: kvport {name} ")
    examples = text.partition("\nExamples:\n")[2].splitlines()
    assert examples
    command = main.get_command(click.Context(main), name)
    for example in examples:
        program, own_name, *arguments = shlex.split(example)
        assert (program, own_name) == ("kvport", name)
        command.make_context(name, arguments)  # Raises for a flag or a value that the command does not take.


def test_the_export_help_is_grouped(cli):
    sections = re.findall(r"^(\w.*):\n((?:  .*\n)+)", cli.text("export", "--help"), re.MULTILINE)
    flags = {title: re.findall(r"^  (?:-h, )?(--[\w-]+)", body, re.MULTILINE) for title, body in sections}
    assert "--precision" in flags["Size and accuracy"] and "--script" in flags["Your own model code"]
    assert "\n  SOURCE\n" not in cli.text("export", "--help")
    assert max(map(len, flags.values())) <= 8


@pytest.mark.parametrize(
    ("command", "extra"),
    [("export a b", "export"), ("dump a b", "export"), ("serve a", "serve"), ("run a --chart heatmap", "charts")],
)
def test_a_missing_extra_is_named(cli, monkeypatch, command, extra):
    monkeypatch.setitem(sys.modules, extras.MODULES[extra][0], None)
    assert f'pip install ".[{extra}]"' in cli.error(*command.split())


def test_a_mistake_is_one_line():
    done = finished([*KVPORT, "run", "missing.onnx", "--prompt", "a"], text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "missing.onnx" in done.stderr


def test_a_closed_pipe_ends_it_quietly():
    with endless_run() as process:
        process.stdout.close()
        assert b"Error" not in process.stderr.read()
        assert process.wait(SECONDS) == 1


def test_what_windows_raises_for_a_closed_pipe_counts_as_one(monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            raise OSError(errno.EINVAL, "Invalid argument")

    with monkeypatch.context() as patch, pytest.raises(BrokenPipeError):
        patch.setattr(sys, "stdout", Closed())
        patch.setattr(sys, "platform", "win32")
        write("text")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_under_stdout_is_one_error():
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with open("/dev/full", "wb") as full:
        command = [*KVPORT, "inspect", MODEL]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, env=environment, timeout=SECONDS)
    assert (done.returncode, done.stderr.count(b"No space left")) == (1, 1)


@posix_only
def test_an_interrupt_ends_it_quietly():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job hands on "ignore".
    try:
        with endless_run() as process:
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=SECONDS)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert process.returncode == 130
    assert b"Traceback" not in errors


def test_pipes_are_utf8_in_any_locale(exported):
    command, prompt = [*KVPORT, "run", exported("cognet-char"), "--max-new-tokens", "0"], "é漢".encode()
    assert finished(command, input=prompt, env=os.environ | {"PYTHONIOENCODING": "cp1252"}).stdout == prompt + b"\n"


@pytest.mark.parametrize("name", ["stdout", "stderr"])
def test_a_redirected_stream_loses_the_code_page_and_line_ends_of_windows(monkeypatch, name):
    for each in ("stdout", "stderr"):
        monkeypatch.setattr(sys, each, io.TextIOWrapper(io.BytesIO(), "cp1252", newline="\r\n"))
    set_up_streams()
    print("é漢", file=getattr(sys, name), flush=True)
    assert getattr(sys, name).buffer.getvalue() == "é漢\n".encode()


def test_arguments_arrive_as_typed_on_windows_too(toy, monkeypatch, capsys):
    toy()
    prompt = "~ costs $$5, $PATH or *_?"
    monkeypatch.setattr(sys, "argv", ["kvport", "run", "m", "--max-new-tokens", "0", "--prompt", prompt])
    monkeypatch.setattr(click.core, "os", type("Windows", (), {**vars(os), "name": "nt"}))
    main(standalone_mode=False)
    assert capsys.readouterr().out == prompt + "\n"


def test_a_terminal_is_not_sent_control_characters(capsys, monkeypatch):
    text = "a\x1b[2J\x9b\r\tb\n"
    write(text)
    assert capsys.readouterr().out == text
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    write(text)
    assert capsys.readouterr().out == "a\\x1b[2J\\x9b\\x0d\tb\n"
    assert as_json(text) == '"a\\u001b[2J\\u009b\\r\\tb\\n"\n'
