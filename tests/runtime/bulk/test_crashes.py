"""A line that kills its worker. Here a death is an exception that leaves the worker's counts as they are."""

import json
from contextlib import suppress

import pytest

from kvport import KvportError, Settings
from kvport.bulk import crashes, runner
from kvport.bulk.source import survey
from state_files import FIXED, write_state_file


class Killed(BaseException):
    pass


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs five lines as Ray would, restarting the worker. `kills(prompt)` decides, and is asked "" on loading."""
    (source := tmp_path / "in.jsonl").write_text("".join(f'{{"prompt": "{prompt}"}}\n\n' for prompt in "abcde"))
    model = write_state_file(tmp_path / "m.onnx", FIXED)
    spec = runner.JobSpec(model, source, {"threads": 1}, Settings(max_new_tokens=6), 1, 16)

    def run(kills):
        attempts, dead, workers = crashes.Attempts(), [], 0

        def risk(prompt):
            if kills(prompt):
                dead.append(True)
                raise Killed

        class Mortal(runner.Runner):
            def __init__(self, spec):
                risk("")
                super().__init__(spec)

            def _prepare(self, record, seed):
                risk(record.fields["prompt"])
                return super()._prepare(record, seed)

        monkeypatch.setattr(crashes, "Runner", Mortal)
        while (workers := workers + 1) < 20:
            dead.clear()
            with suppress(Killed):
                worker = crashes.GuardedRunner(spec, lambda *given: 0 if dead else attempts.count(*given))
                return [json.loads(line) for line in worker.run(survey(source)[0][0]).splitlines()], workers
        pytest.fail("The job never ends.")

    return run


def test_such_lines_get_errors_and_the_others_their_answers(run):
    (clean, _), (lines, workers) = run(lambda _: False), run(lambda prompt: prompt in ("b", "e"))
    assert [(line["line"], "died" in line["error"]) for line in lines if "error" in line] == [(3, True), (9, True)]
    assert ([lines[index] for index in (0, 2, 3)], workers) == ([clean[index] for index in (0, 2, 3)], 5)


def test_one_death_blames_no_line(run):
    deaths = ["c"]
    assert run(lambda prompt: prompt in deaths and deaths.pop()) == (run(lambda _: False)[0], 2)


def test_workers_that_die_on_loading_end_the_job(run):
    with pytest.raises(KvportError, match="died while loading"):
        run(lambda prompt: not prompt)
