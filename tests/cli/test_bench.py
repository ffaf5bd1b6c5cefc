"""`kvport bench`: what it runs and reports, not how fast."""

import pytest

from toy import chaotic


def lengths(record):
    return [timing["length"] for timing in record["results"]]


@pytest.mark.parametrize("case", ["nanogpt-char", "cognet-char"])
def test_a_context_shorter_than_every_default_length(cli, exported, case):
    record = cli.record("bench", exported(case), "--repeats", 1, "--device", "cpu")
    (timing,) = record["results"]
    assert (record["device"], timing.pop("error")) == ("cpu", None)
    assert record["parameters"] > 0
    assert all(value > 0 for value in timing.values())
    assert timing["tokens_per_second"] * timing["latency_ms"] == pytest.approx(1000 * timing["length"])


def test_lengths(cli, toy):
    toy(context_length=300)
    assert lengths(cli.record("bench", "m")) == [128, 256]
    assert lengths(cli.record("bench", "m", "--lengths", "1,300,301")) == [1, 300]
    assert "context is 300" in cli.error("bench", "m", "--lengths", "301")
    assert "not a list of lengths" in cli.error("bench", "m", "--lengths", "0")


def test_every_run_reads_its_whole_prompt(cli, toy):
    model = toy()
    cli.text("bench", "m", "--lengths", 100, "--repeats", 2)
    assert model.passes == ([[100]] + [[1]] * 32) * 3


def test_running_out_of_memory_is_reported_in_its_line(cli, toy):
    def small(tokens):
        if len(tokens) > 200:
            raise MemoryError
        return chaotic(tokens)

    toy(small)
    lines = cli.text("bench", "m", "--lengths", "256,128").splitlines()[-2:]
    assert ["out of memory" in line for line in lines] == [True, False]
