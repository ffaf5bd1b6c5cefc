"""A draft model: the same output, and the time that it saves on a simulated clock."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import kvport
from kvport import KvportError, Settings
from kvport.decode import engine, speculation
from kvport.decode.draft_model import require_compatible_draft
from kvport.decode.factory import EngineFactory
from kvport.decode.sequence import SequenceGroup
from kvport.text.prompts import encode_prompt
from state_files import FIXED, HYBRID, greedy, write_state_file
from toy import ToyCache, chaotic, plain_greedy, toy_session

PROMPT = list(range(100))


def like(scorer, noise):
    return lambda tokens: scorer(tokens) + noise * np.random.default_rng(len(tokens)).standard_normal(256, np.float32)


def unrelated(tokens):
    return chaotic([1, *tokens])


@pytest.fixture
def drafted(monkeypatch):
    """Makes a model whose pass takes a second, and a tenth more for each further token. `cost` scales the draft."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(engine, "time", clock)
    monkeypatch.setattr(speculation, "perf_counter", clock.perf_counter)

    class TimedCache(ToyCache):
        def _extend(self, slots, tokens, keep):
            count = sum(map(len, tokens))
            clock.now += self.session.cost * (1 + (0.1 if count < 32 else 0.04) * (count - 1))
            return super()._extend(slots, tokens, keep)

    class TimedEngines(EngineFactory):
        def new_cache(self, session=None):
            return TimedCache(session or self.session)

    def make(draft_scorer, cost=0.3, draft_facts=None, **facts):
        session, draft = toy_session(**facts), toy_session(draft_scorer, **draft_facts or facts)
        session.cost, draft.cost = 1, cost
        model = kvport.Model(TimedEngines(session, draft=draft))
        model.passes, model.clock = session.passes, clock
        return model

    return make


def generate(model, prompt, **given):
    """Run a seed as if it had been drawn. A seed that the caller names would set the draft aside."""
    encoded = encode_prompt(prompt, Settings(**given), model.tokenizer, model.info)
    return list(model.events_of([encoded], keep_batches=True))[-1].result


def speedup(model, count=200, prompt=PROMPT):
    seconds = []
    for speculate in (False, True):
        started = model.clock.now
        generate(model, prompt, seed=0, max_new_tokens=count, speculate=speculate)
        seconds.append(model.clock.now - started)
    return seconds[0] / seconds[1]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 1.0},
        {"temperature": 0.8, "top_k": 5, "repetition_penalty": 1.2, "no_repeat_ngram_size": 3},
        {"temperature": 0.7, "stop": "ag"},
        {"overflow": "shift"},
        {"overflow": "slide"},
        {"json_schema": {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 9}},
    ],
    ids=str,
)
def test_output_for_a_seed_is_the_same_with_and_without(drafted, toy, settings):
    model, plain = drafted(like(chaotic, 0.3), context_length=150), toy(context_length=150)
    for seed in range(2):
        found, wanted = (generate(one, PROMPT, seed=seed, max_new_tokens=90, **settings) for one in (model, plain))
        assert (found.token_ids, found.finish_reason) == (wanted.token_ids, wanted.finish_reason)
    assert len(model.passes) < len(plain.passes)


def test_the_draft_reads_a_text_again_for_another_owner(drafted):
    def draft_passes(second_owner):
        model = drafted(chaotic)
        engine = model._engines.new_engine()
        for owner in ("ann", second_owner):
            group = SequenceGroup(model.info, Settings(max_new_tokens=60, temperature=0), owner=owner, reuse=True)
            engine.add(group.start(PROMPT, 0))
            while len(engine):
                engine.step()
        return [count for (count,) in model._engines._draft.passes if count >= len(PROMPT)]

    assert (len(draft_passes("ann")), len(draft_passes("bob"))) == (1, 2)


def test_a_close_draft_draws_the_same_tokens_and_saves_time(drafted):
    assert speedup(drafted(like(chaotic, 0.05))) > 1.7


@pytest.mark.parametrize(
    ("draft_scorer", "cost"),
    [
        (unrelated, 0.02),
        (unrelated, 0.3),
        (like(chaotic, 2), 0.4),
        (chaotic, 1.0),
        (lambda _: np.full(256, np.nan), 0.3),
    ],
    ids=["tiny and wrong", "wrong", "middling", "no faster", "NaN"],
)
def test_a_bad_draft_costs_little_at_first_and_less_later(drafted, draft_scorer, cost):
    model = drafted(draft_scorer, cost)
    assert speedup(model) > 0.93
    assert speedup(model, 400) > 0.97


def test_a_draft_that_lost_on_one_text_is_tried_again(drafted):
    model = drafted(lambda tokens: (chaotic if tokens[0] else unrelated)(tokens))
    speedup(model)
    assert speedup(model, 400, prompt=[1]) > 1.4


def test_a_long_prompt_is_not_read_twice_for_a_few_tokens(drafted):
    assert speedup(drafted(chaotic), 10, prompt=PROMPT * 10) == pytest.approx(1)


def test_a_draft_stops_at_its_own_context(drafted):
    model = drafted(chaotic, draft_facts={"context_length": 120})
    assert model.generate(PROMPT, temperature=0, max_new_tokens=60).token_ids == plain_greedy(chaotic, PROMPT, 60)


@pytest.mark.parametrize("draft_parts", [HYBRID, ("recurrent", "growing")], ids=["right", "often wrong"])
def test_models_with_fixed_state_draft_and_are_drafted_for(tmp_path, monkeypatch, draft_parts):
    monkeypatch.setattr(speculation, "_TRIAL_SHARE", 100)  # Try the draft at every step, however slow it is.
    draft = write_state_file(tmp_path / "draft.onnx", draft_parts)
    model = kvport.load(write_state_file(tmp_path / "model.onnx", HYBRID), draft=draft, threads=1)
    for prompt in ([1, 2, 3], PROMPT):
        assert model.generate(prompt, temperature=0, max_new_tokens=60).token_ids == greedy(prompt, 60, HYBRID)


def bpe(*pieces, **rest):
    return {"kind": "tokenizers", "json": json.dumps({"model": {"vocab": {p: i for i, p in enumerate(pieces)}}} | rest)}


@pytest.mark.parametrize(
    ("model", "draft", "reason"),
    [
        ({"cache": "none"}, {}, "the model has no cache"),
        ({}, {"cache": "none"}, "it has no cache"),
        ({}, {"vocab_size": 300}, "300 tokens, and the model's 256"),
        ({"tokenizer": bpe("a", "b")}, {"tokenizer": bpe("b", "a")}, "stand for other text"),
        ({}, {"tokenizer": bpe("a")}, "stand for other text"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(model, draft, reason):
    with pytest.raises(KvportError, match=rf"small\.onnx cannot be this model's draft: .*{reason}"):
        require_compatible_draft(toy_session(**model).manifest, toy_session(**draft).manifest, "small.onnx")


def test_the_same_vocabulary_fits_whatever_else_the_tokenizer_does(tmp_path):
    chat, base = (toy_session(tokenizer=bpe("a", "b", post_processor=adds)).manifest for adds in ("start", None))
    require_compatible_draft(chat, base, "base.onnx")
    with pytest.raises(KvportError, match="200 tokens"):
        kvport.load(
            write_state_file(tmp_path / "m.onnx", FIXED),
            draft=write_state_file(tmp_path / "d.onnx", FIXED, vocab_size=200),
        )
