"""The command as a process: imports, pipes, signals and terminals."""

import os
import signal
import subprocess
import sys

import pytest

from kvport_cli import COMMANDS, extras
from kvport_cli.output.terminal import as_json, write

KVPORT = [sys.executable, "-m", "kvport"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and pipes")


def endless_run(path):
    command = [*KVPORT, "run", path, "--prompt", "3 ", "--max-new-tokens", "1000000000", "--device", "cpu"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert b"\x1b" not in process.stdout.read(20)
    return process


@pytest.mark.parametrize("command", [[], ["run"], ["chat"], ["analyze"], ["bench"]])
def test_help_loads_no_heavy_library(command):
    line = [sys.executable, "-X", "importtime", "-m", "kvport", *command, "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "click" in imported
    assert imported.isdisjoint({"onnxruntime", "torch", "numpy", "matplotlib"})


@pytest.mark.parametrize("name", COMMANDS)
def test_every_listed_command_exists(cli, name):
    assert cli.text(name, "--help").startswith(f"Usage: kvport {name} ")


@pytest.mark.parametrize(
    ("command", "extra"),
    [("export a b", "export"), ("dump a b", "export"), ("serve a", "serve"), ("run a --chart heatmap", "charts")],
)
def test_a_missing_extra_is_named(cli, monkeypatch, command, extra):
    monkeypatch.setitem(sys.modules, extras.MODULES[extra][0], None)
    assert f'pip install ".[{extra}]"' in cli.error(*command.split())


def test_a_mistake_is_one_line():
    done = subprocess.run([*KVPORT, "run", "missing.onnx", "--prompt", "a"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "missing.onnx" in done.stderr


@posix_only
def test_a_closed_pipe_ends_it_quietly(exported):
    with endless_run(exported("nanogpt-char")) as process:
        process.stdout.close()
        errors = process.stderr.read()
    assert process.returncode == 1
    assert b"Error" not in errors


@posix_only
def test_an_interrupt_ends_it_quietly(exported):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job hands on "ignore".
    try:
        process = endless_run(exported("nanogpt-char"))
    finally:
        signal.signal(signal.SIGINT, previous)
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate()
    assert process.returncode == 130
    assert b"Traceback" not in errors


def test_pipes_are_utf8_in_any_locale(exported):
    command, prompt = [*KVPORT, "run", exported("cognet-char"), "--max-new-tokens", "0"], "é漢".encode()
    done = subprocess.run(command, input=prompt, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert done.stdout.rstrip() == prompt


def test_a_terminal_is_not_sent_control_characters(capsys, monkeypatch):
    text = "a\x1b[2J\x9b\r\tb\n"
    write(text)
    assert capsys.readouterr().out == text
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    write(text)
    assert capsys.readouterr().out == "a\\x1b[2J\\x9b\\x0d\tb\n"
    assert as_json(text) == '"a\\u001b[2J\\u009b\\r\\tb\\n"\n'
