"""The decode loop, against a plain loop over one sequence."""

import random

import numpy as np
import pytest

from kvport import KvportError, Settings
from kvport.decode import processors
from kvport.decode.engine import SHARED_PREFILL_BUDGET, Engine
from kvport.decode.sequence import SequenceGroup
from toy import BYTES_PER_TOKEN, ToyCache, chaotic, copying, plain_greedy, toy_session


class Bench:
    def __init__(self, scorer=chaotic, facts=None, **options):
        self.session = toy_session(scorer, **facts or {})
        self.cache = ToyCache(self.session)
        self.engine = Engine(self.cache, self.session.manifest, **options)

    def add(self, prompt, count, *, reuse=True, owner=None, **settings):
        given = Settings(**{"temperature": 0, "max_new_tokens": count} | settings)
        self.engine.add(
            sequence := SequenceGroup(self.session.manifest, given, reuse=reuse, owner=owner).start(list(prompt), 0)
        )
        return sequence

    def finish(self):
        while len(self.engine):
            self.engine.step()

    def run(self, prompt, count=1, **options):
        sequence = self.add(prompt, count, **options)
        self.finish()
        return sequence


def output(sequence):
    return sequence.tokens[sequence.prompt_length :]


def text_of(length, seed=0):
    return list(random.Random(seed).randbytes(length))


@pytest.mark.parametrize("seed", range(12))
def test_sequences_that_come_and_go_at_random_each_equal_the_plain_loop(seed):
    chance, scorer = random.Random(seed), copying(9)
    bench = Bench(scorer, {"context_length": 200}, batch_size=4, prefix_bytes=500 * BYTES_PER_TOKEN)
    sequences = []
    for _ in range(120):
        if chance.random() < 0.2:
            start = chance.choice([text_of(250, 1), b"abcdefg" * 30, *(one.tokens for one in sequences[-2:])])
            prompt = [*start[: chance.randrange(250)], *text_of(chance.randint(1, 3), chance.random())]
            sequences.append(bench.add(prompt, chance.randint(0, 25), reuse=chance.random() < 0.8))
        if sequences and chance.random() < 0.05:
            bench.engine.remove(chance.choice(sequences[-3:]))
        bench.engine.step()
        assert bench.engine.running <= 4
    bench.finish()
    for one in sequences:
        count = one.settings.max_new_tokens if one.done else len(output(one))
        assert one.error is None
        assert output(one) == plain_greedy(scorer, one.tokens[: one.prompt_length], count, context=200)
    assert len(bench.cache.slots) <= 1


def test_rows_share_a_pass_until_they_finish():
    bench = Bench()
    for count in (2, 3, 5):
        bench.add([count], count, speculate=False)
    bench.finish()
    assert bench.session.passes == [[1, 1, 1], [1, 1, 1], [1, 1], [1], [1]]


def test_a_long_prompt_stalls_neither_a_running_sequence_nor_a_short_prompt():
    bench = Bench()
    running = bench.add([1], 100, speculate=False)
    bench.engine.step()
    long, short = bench.add(text_of(2000), 1), bench.add([2], 1)
    for _ in range(5):
        bench.engine.step()
    assert (len(output(running)), short.done, long.done) == (6, True, False)
    assert max(max(counts) for counts in bench.session.passes) == SHARED_PREFILL_BUDGET


def test_short_prompts_cannot_starve_a_long_one():
    bench = Bench()
    long = bench.add(text_of(2000), 1)
    for step in range(30):
        for row in range(6):
            bench.add(text_of(100, f"{step}/{row}"), 1)
        bench.engine.step()
    assert long.done


def test_samples_of_one_prompt_read_it_once():
    bench = Bench()
    samples = [bench.add(text_of(700), 2, reuse=False) for _ in range(3)]
    bench.finish()
    assert [one.reused for one in samples] == [0, 699, 699]


def test_a_prefix_outlives_other_requests_until_its_memory_is_needed():
    bench = Bench(prefix_bytes=250 * BYTES_PER_TOKEN)
    for seed in (1, 2):
        bench.run(text_of(100, seed))
    assert bench.run([*text_of(100, 1)[:60], 0, 0]).reused == 60
    for seed in (3, 4, 5):
        bench.run(text_of(100, seed))
    assert bench.run(text_of(100, 1)).reused == 0


@pytest.mark.parametrize("where", ["running", "parked", "saved"])
def test_a_prefix_serves_its_owner_and_no_other(where):
    def passes(owner, prompt):
        bench = Bench()
        bench.add(text_of(100), 50 if where == "running" else 1, owner="ann", speculate=False)
        bench.engine.step()
        if where == "saved":
            bench.run(text_of(100, 2), owner="cyd")
        bench.run(prompt, owner=owner)
        return bench.session.passes

    assert passes("bob", text_of(100)) == passes("bob", text_of(100, 1)) != passes("ann", text_of(100))


def test_a_prefix_is_not_replaced_by_another_owners_longer_one():
    bench = Bench()
    for owner, length in (("ann", 100), ("bob", 120), ("cyd", 20)):
        bench.run(text_of(length), owner=owner)
    assert bench.run(text_of(100), owner="ann").reused == 99


def test_choices_share_their_banned_words_and_wait_without_a_sampler(monkeypatch):
    built, words = [], processors.Words
    monkeypatch.setattr(processors, "Words", lambda *given: built.append(given) or words(*given))
    bench = Bench(batch_size=2)
    settings = Settings(max_new_tokens=2, bad_words_ids=[[1, 2]], no_repeat_ngram_size=2)
    group = SequenceGroup(bench.session.manifest, settings)
    for seed in range(9):
        bench.engine.add(group.start([1, 2, 3], seed))
    bench.engine.step()
    assert len(built) == 1 + 2


def test_without_reuse_nothing_is_taken_or_left():
    bench = Bench()
    bench.run(text_of(100))
    assert bench.run(text_of(100), reuse=False).reused == 0
    assert not bench.cache.slots


def test_without_a_cache_a_prompt_is_read_whole_and_never_shared():
    bench = Bench(copying(50), {"cache": "none"})
    bench.run(b"abc" * 300, 4)
    bench.run(b"abc" * 300, 4)
    assert bench.session.passes == [[900], [1], [1], [1]] * 2


@pytest.mark.parametrize("failure", ["nan", "raise"])
@pytest.mark.parametrize("length", [1, 4])
def test_a_failing_sequence_harms_no_other(failure, length):
    def scorer(tokens):
        if tokens[0] != 13 or len(tokens) < length:
            return chaotic(tokens)
        if failure == "raise":
            raise KvportError("kernel failed")
        return np.full(256, np.nan, np.float32)

    bench = Bench(scorer)
    first, doomed, last = (bench.add([token], 10) for token in (12, 13, 14))
    bench.finish()
    assert isinstance(doomed.error, KvportError)
    assert len(output(doomed)) == length - 1
    assert [output(first), output(last)] == [plain_greedy(chaotic, [token], 10) for token in (12, 14)]
