"""A reproducible sequence gets the same log-probabilities to the last bit, whatever is cached or runs beside it."""

import random

import pytest

from kvport import Settings, kernels
from kvport.decode import speculation
from kvport.decode.factory import EngineFactory
from kvport.decode.sequence import SequenceGroup
from state_files import HYBRID, write_state_file
from toy import ToyEngines, toy_session


def add(engines, engine, prompt, count=24, seed=1, **options):
    settings = Settings(max_new_tokens=count, ignore_eos=True, temperature=0.8)
    engine.add(sequence := SequenceGroup(engines.info, settings, top=0, **options).start(prompt, seed))
    return sequence


def finish(engine):
    while len(engine):
        engine.step()


def assert_reproducible(engines, seed=0, requests=14):
    """Run requests in random company, and the reproducible ones again as ordinary ones, cold and alone."""
    chance, engine, sequences = random.Random(seed), engines.new_engine(6), []
    text = [chance.randrange(40) for _ in range(30)] * 2 + [chance.randrange(40) for _ in range(600)]
    for _ in range(requests):
        start = chance.choice([text, text, *(one.tokens for one in sequences[-2:])])
        prompt = [*start[: chance.choice([0, 50, 255, 256, 300, 511, 512, 660])], chance.randrange(2)]
        sequences.append(add(engines, engine, prompt, reuse=True, reproducible=chance.random() < 0.65))
        for _ in range(chance.choice([0, 1, 5, 60])):
            engine.step()
    finish(engine)
    reproducible = [one for one in sequences if one.group.reproducible]
    for one in reproducible:
        plain = EngineFactory(engines.session)
        alone = add(plain, engine := plain.new_engine(), one.tokens[: one.prompt_length])
        finish(engine)
        assert (one.error, one.tokens, one.scores) == (None, alone.tokens, alone.scores)
    assert any(one.reused for one in reproducible)


@pytest.fixture(scope="module")
def int8(chat_folder, tmp_path_factory):
    import kvport_exporter

    path = tmp_path_factory.mktemp("int8") / "model.onnx"
    kvport_exporter.export(chat_folder, path, precision="int8", calibration="none", max_kl=9, threads=1)
    return path


@pytest.mark.parametrize("seed", range(3))
def test_in_int8(int8, seed):
    assert_reproducible(EngineFactory.load(int8, threads=1), seed)


@pytest.fixture(scope="module")
def batch_invariant(chat_folder, tmp_path_factory):
    import kvport_exporter

    path = tmp_path_factory.mktemp("fp16") / "model.onnx"
    kvport_exporter.export(chat_folder, path, precision="fp16", threads=1)
    return path


@pytest.mark.parametrize("switch", ["on", "off"])
@pytest.mark.parametrize("draft", [False, True])
def test_with_16_bit_weights(batch_invariant, int8, draft, switch, monkeypatch):
    monkeypatch.setenv(kernels.SWITCH, switch)
    monkeypatch.setattr(speculation, "_TRIAL_SHARE", 100)  # Try the draft at every step, however slow it is.
    engines = EngineFactory.load(batch_invariant, draft=int8 if draft else None, threads=2)
    assert engines.session.batch_invariant == (switch == "on")
    assert_reproducible(engines)


@pytest.mark.parametrize("seed", range(3))
def test_with_fixed_size_state(tmp_path, seed):
    assert_reproducible(EngineFactory.load(write_state_file(tmp_path / "m.onnx", HYBRID), threads=1), seed)


def test_in_a_batch_invariant_session_all_share_a_pass():
    engines = ToyEngines(toy_session(batch_invariant=True))
    engine = engines.new_engine()
    for token in range(7):
        add(engines, engine, [token], count=3, reproducible=token < 4)
    finish(engine)
    assert engines.session.passes == [[1] * 7] * 3


def test_the_others_share_a_pass_and_wait_for_one_more():
    engines = ToyEngines(toy_session())
    engine = engines.new_engine()
    sequences = [add(engines, engine, [token], reproducible=token < 4) for token in range(7)]
    engine.step()
    del engines.session.passes[:]
    for _ in range(8):
        engine.step()
    assert engines.session.passes == [[1, 1, 1], [1]] * 8
    assert [len(one.tokens) for one in sequences] == [4] * 4 + [10] * 3
