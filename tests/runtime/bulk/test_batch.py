"""Bulk generation: a file of prompts in, a file of completions out."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

import kvport
from kvport.bulk.output import Output, open_output
from kvport.bulk.source import MAX_LINE_BYTES
from kvport_cli import main
from servers import wait_until

FLAGS = ["--seed", "7", "--temperature", "1.5", "--max-new-tokens", "24", "--threads", "1"]

# Loaded by every Python process of a Ray job: records and prevents any attempt to reach another machine.
STAY_LOCAL = """
import os, sys

def check(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        address = arguments[1] if event == "socket.connect" else arguments
        if isinstance(address, tuple) and address[0] not in (None, "127.0.0.1", "::1", "localhost"):
            with open(os.path.join(os.path.dirname(__file__), "attempts"), "a") as log:
                print(event, address, sys.argv[:1], file=log)
            raise OSError("not local")

sys.addaudithook(check)
"""


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def batch(*arguments):
    return CliRunner().invoke(main, ["batch", *map(str, arguments), *FLAGS], catch_exceptions=False)


def start_batch(*arguments, **options):
    return subprocess.Popen([sys.executable, "-m", "kvport", "batch", *map(str, arguments), *FLAGS], **options)


def has_lines(path):
    return path.exists() and b"\n" in path.read_bytes()


@pytest.fixture(scope="module")
def job(chat_model, tmp_path_factory):
    """An input of several blocks, with bad lines among them, and its output."""
    folder = tmp_path_factory.mktemp("batch")
    lines = [{"id": n, "prompt": "The pilot " * (1 + n % 5)} if n % 50 else {"id": n} for n in range(900)]
    source = write_lines(folder / "in.jsonl", lines)
    assert batch(chat_model, source, folder / "out.jsonl").exit_code == 0
    return source, (folder / "out.jsonl").read_bytes()


def test_lines_keep_their_fields_and_order_and_their_own_settings(exported, tmp_path):
    case = json.loads((Path(__file__).parents[2] / "data/checkpoints/nanogpt-char/case.json").read_text("utf-8"))
    greedy = case["greedy_text"].removeprefix(case["prompt"])
    shared = {"prompt": case["prompt"], "temperature": 0}
    lines = [
        shared | {"max_new_tokens": 40, "note": {"é": ["\u2028", 10**30, None]}},
        shared | {"max_tokens": 3},
        shared | {"stop": "\n"},
    ]
    batch(exported("nanogpt-char"), write_lines(tmp_path / "in é.jsonl", lines), tmp_path / "new" / "out.jsonl")
    endings = [(greedy[:40], "length"), (greedy[:3], "length"), (greedy.partition("\n")[0], "stop")]
    assert read_lines(tmp_path / "new" / "out.jsonl") == [
        line | {"completion": text, "finish_reason": reason}
        for line, (text, reason) in zip(lines, endings, strict=True)
    ]


def test_a_lines_draws_depend_on_no_other_line(chat_model, job, tmp_path):
    source, expected = job
    lines = read_lines(source)[:30]
    lines[1], lines[2] = {"prompt": "The heron", "seed": 11}, {"messages": [{"role": "user", "content": "A"}]}
    batch(chat_model, write_lines(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl", "--batch-size", "3")
    records = read_lines(tmp_path / "out.jsonl")
    assert records[3:] == [json.loads(line) for line in expected.splitlines()[3:30]]
    assert len({record["completion"] for record in records[1:]}) == 29
    alone = kvport.load(chat_model).generate("The heron", seed=11, temperature=1.5, max_new_tokens=24)
    assert records[1]["completion"] == alone.text


def test_a_bad_line_is_recorded_with_its_number_and_the_rest_go_on(chat_model, tmp_path):
    bad = {
        b"{oops": "not JSON",
        b"[" * 5000: "not JSON",
        b'"text"': "not a JSON object",
        b'{"prompt": "\xe9"}': "not UTF-8",
        b'{"text": "a"}': "prompt",
        b'{"messages": [1]}': "messages",
        b'{"prompt": [999]}': "out of range",
        b'{"prompt": "a", "top_p": 2, "line": "mine"}': "top_p",
        b"x" * (2 * MAX_LINE_BYTES + 7): "limit",
    }
    (tmp_path / "in.jsonl").write_bytes(b"\n".join([b"", *bad, b'{"prompt": "a", "completion": "b", "error": 1}']))
    assert "9 of them" in batch(chat_model, tmp_path / "in.jsonl", tmp_path / "out.jsonl").stderr
    *failures, good = read_lines(tmp_path / "out.jsonl")
    for line, (failure, cause) in enumerate(zip(failures, bad.values(), strict=True), start=2):
        assert (failure["line"], cause in failure["error"]) == (line, True)
    assert (failures[7]["input_line"], good["input_completion"], good["input_error"]) == ("mine", "b", 1)
    assert batch(chat_model, tmp_path / "in.jsonl", tmp_path / "out.jsonl", "--resume").exit_code == 0


def test_a_file_from_windows_with_blank_lines_gives_the_same_output(chat_model, job, tmp_path):
    source, expected = job
    (tmp_path / "in.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n \r\n".join(source.read_bytes().splitlines()[:40]))
    batch(chat_model, tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_bytes().splitlines() == expected.splitlines()[:40]


def test_a_file_with_no_good_line_is_a_failure(chat_model, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n', encoding="utf-16")
    assert batch(chat_model, tmp_path / "in.jsonl", tmp_path / "out.jsonl").exit_code == 1
    assert "UTF-8" in read_lines(tmp_path / "out.jsonl")[0]["error"]


def test_resume_after_a_kill_loses_and_doubles_nothing(chat_model, job, tmp_path):
    (source, expected), target = job, tmp_path / "out.jsonl"
    with start_batch(chat_model, source, target) as process:
        wait_until(lambda: has_lines(target))
        process.kill()
    assert len(target.read_bytes()) < len(expected)
    assert batch(chat_model, source, target, "--resume").exit_code == 0
    assert target.read_bytes() == expected


@pytest.mark.parametrize("missing", [0, 1, 20, 9000])
def test_resume_from_the_middle_of_a_line(chat_model, job, tmp_path, missing):
    (source, expected), target = job, tmp_path / "out.jsonl"
    target.write_bytes(expected[: len(expected) - missing])
    assert batch(chat_model, source, target, "--resume").exit_code == 0
    assert target.read_bytes() == expected


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"earlier\n", [], "--resume"),
        (b"earlier", ["--resume"], "does not belong"),
        (b'{"id": 5, "completion": "", "finish_reason": "stop"}\n', ["--resume"], "does not belong"),
        (b"earlier\n", ["--overwrite", "--top-p", "2"], "top_p"),
    ],
)
def test_an_existing_output_is_not_lost_by_mistake(chat_model, job, tmp_path, content, flags, message):
    (target := tmp_path / "out.jsonl").write_bytes(content)
    refusal = batch(chat_model, job[0], target, *flags)
    assert (refusal.exit_code, message in refusal.stderr, target.read_bytes()) == (1, True, content)


def test_the_input_is_never_the_output(chat_model, job):
    assert "one of the inputs" in batch(chat_model, job[0], job[0], "--overwrite").stderr


def test_a_second_job_on_one_output_is_refused_under_any_name(chat_model, job, tmp_path):
    (source, expected), target = job, tmp_path / "out.jsonl"
    with open_output(target, resume=True, overwrite=False) as first:
        first.write(expected.splitlines(keepends=True)[0])
        os.link(target, tmp_path / "link.jsonl")
        for name, flag in (("out.jsonl", "--resume"), ("link.jsonl", "--overwrite")):
            assert "Another job" in batch(chat_model, source, tmp_path / name, flag).stderr
    assert target.read_bytes() == expected.splitlines(keepends=True)[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[: len(data) * 3 // 4], "has shrunk"),
        (lambda data: data[:-5], "was changed"),
        (lambda data: data.replace(b'"id": 70,', b'"id": 77,'), "was changed"),
    ],
)
def test_an_input_that_changes_during_the_job_is_an_error(chat_model, job, tmp_path, monkeypatch, change, message):
    source, target = write_lines(tmp_path / "in.jsonl", read_lines(job[0])[:100]), tmp_path / "out.jsonl"
    changed, write = change(source.read_bytes()), Output.write
    monkeypatch.setattr(Output, "write", lambda self, answer: (source.write_bytes(changed), write(self, answer)))
    result = batch(chat_model, source, target)
    assert (result.exit_code, message in result.stderr) == (1, True)
    assert target.read_bytes().splitlines() == job[1].splitlines()[:64]


def test_newer_settings_go_in_an_object_and_leave_the_datas_fields_alone(chat_model, tmp_path):
    plain = {"prompt": "The", "temperature": 0}
    own = [{"choices": ["x"]}, {"regex": "x", "n": 2}, {"max_completion_tokens": 2, "n": 3}, {"settings": {"level": 1}}]
    lines = [plain, *(plain | fields for fields in own)]
    lines += [plain | {"settings": {"choices": ["baker"], "max_tokens": 9}}, plain | {"settings": {"temprature": 1}}]
    result = batch(chat_model, write_lines(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl")
    first, *passed, chosen, misspelt = read_lines(tmp_path / "out.jsonl")
    assert passed == [first | fields for fields in own]
    assert (chosen["completion"], "Did you mean temperature" in misspelt["error"]) == ("baker", True)
    (warning,) = (line for line in result.stderr.splitlines() if "not applied" in line)
    assert ": max_completion_tokens, n, regex, settings." in warning


def test_messages_are_read_as_the_server_reads_them_and_a_cut_prompt_says_so(chat_model, tmp_path):
    contents = ("The heron", [{"type": "text", "text": "The heron"}])
    lines = [{"messages": [{"role": "user", "content": content}], "seed": 1, "notice": 0} for content in contents]
    lines += [{"messages": [{"role": "user", "text": "A"}]}, {"prompt": [5] * 1030, "overflow": "shift", "notice": 0}]
    for flags in ([], ["--resume"]):
        assert batch(chat_model, write_lines(tmp_path / "in", lines), tmp_path / "out", *flags).exit_code == 0
    plain, in_parts, misnamed, cut = read_lines(tmp_path / "out")
    assert (plain["completion"], plain["notice"]) == (in_parts["completion"], 0)
    assert "content" in misnamed["error"]
    assert ("of its 1,030 tokens were dropped" in cut["notice"], cut["input_notice"]) == (True, 0)


def test_the_output_is_strict_json_and_resumes(chat_model, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a", "w": [NaN, -Infinity, 1e999, "NaN"]}\n', encoding="utf-8")
    for flags in ([], ["--resume"]):
        assert batch(chat_model, tmp_path / "in.jsonl", tmp_path / "out.jsonl", *flags).exit_code == 0
    assert [line["w"] for line in read_lines(tmp_path / "out.jsonl")] == [[None, None, None, "NaN"]]


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b'[\n{"prompt": "a"},\n{"prompt": "b"}\n]', "JSON array"),
        (b'[{"prompt": "a"}]', "JSON array"),
        (b"\xef\xbb\xbfid;Prompt\r\n1;a\r\n", "CSV"),
        (b'{"prompt": "a"}\r{"prompt": "b"}\r', "end in CR"),
        (b"id,text\n1,a\n", "CSV"),
        ('{"prompt": "a"}\n'.encode("utf-16"), "UTF-16"),
    ],
)
def test_another_kind_of_file_is_named(chat_model, tmp_path, data, kind):
    (tmp_path / "in").write_bytes(data)
    result = batch(chat_model, tmp_path / "in", tmp_path / "out.jsonl")
    assert (result.exit_code, kind in result.stderr) == (1, True)


def test_a_job_with_a_seed_leaves_out_the_draft_whose_use_depends_on_the_clock(chat_model, tmp_path, monkeypatch):
    monkeypatch.setattr("kvport.decode.factory.DraftSpeculator", None)
    source = write_lines(tmp_path / "in.jsonl", [{"prompt": "The pilot"}])
    result = batch(chat_model, source, tmp_path / "out.jsonl", "--draft", chat_model)
    assert (result.exit_code, "draft is not used" in result.stderr) == (0, True)


def ray_workers(process):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "ray::MapWorker" in " ".join(child.cmdline()):
                found.append(child)
    return found


def test_two_ray_workers_give_the_same_output_though_one_is_killed(chat_model, job, tmp_path):
    (source, expected), target = job, tmp_path / "out.jsonl"
    (tmp_path / "sitecustomize.py").write_text(STAY_LOCAL, encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    with start_batch(chat_model, source, target, "--ray", "--workers", "2", env=environment) as process:
        try:
            wait_until(
                lambda: process.poll() is not None or (has_lines(target) and len(ray_workers(process)) == 2), 200
            )
            victim = ray_workers(process)[0]
            victim.kill()
            assert len(target.read_bytes()) < len(expected)
            assert process.wait(300) == 0
        finally:
            process.terminate()
    assert target.read_bytes() == expected
    assert not (tmp_path / "attempts").exists(), (tmp_path / "attempts").read_text(encoding="utf-8")
