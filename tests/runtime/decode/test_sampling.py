"""Sampling, against transformers' probabilities."""

import numpy as np
import pytest
import torch
import transformers as hf

from kvport import KvportError, Settings
from kvport.decode.processors import processors_for
from kvport.decode.sampling import Sampler, draw, score, weigh

CASES = [
    {},
    {"temperature": 0.5},
    {"temperature": 3.0, "top_k": 7},
    {"top_k": 200},
    {"top_k": 10**6},
    {"top_p": 0.8},
    {"top_p": 0.0},
    {"min_p": 0.05},
    {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.1},
]


def logits_of(size, seed=0):
    return (np.random.default_rng(seed).standard_normal(size) * 3).astype(np.float32)


def transformers_probabilities(logits, settings):
    warpers = [
        hf.TemperatureLogitsWarper(settings.temperature),
        hf.TopKLogitsWarper(settings.top_k or len(logits)),
        hf.TopPLogitsWarper(settings.top_p),
        hf.MinPLogitsWarper(settings.min_p),
    ]
    return hf.LogitsProcessorList(warpers)(None, torch.tensor(logits).double()[None]).softmax(-1)[0].numpy()


def sampler(prompt=(), **settings):
    given = Settings(**settings)
    return Sampler(given, np.random.default_rng(0), [make(list(prompt)) for make in processors_for(given, ())])


@pytest.mark.parametrize("size", [3, 65, 50257])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_weights_are_transformers_probabilities(case, size):
    logits, settings = logits_of(size), Settings(**case)
    weights = weigh(logits, float(logits.max()), settings)
    expected = transformers_probabilities(logits, settings)
    np.testing.assert_array_equal(weights > 0, expected > 0)
    np.testing.assert_allclose(weights / weights.sum(), expected, rtol=1e-4)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_draws_follow_those_probabilities(case):
    logits, draws = logits_of(700), 6000
    chooser = sampler(**case)
    counts = np.bincount([chooser.choose(logits) for _ in range(draws)], minlength=len(logits))
    expected = transformers_probabilities(logits, Settings(**case)) * draws
    assert not counts[expected == 0].any()
    common = expected >= 10
    observed = np.append(counts[common], counts[~common].sum())
    expected = np.append(expected[common], expected[~common].sum() + 1e-9)
    freedom = len(observed)
    assert ((observed - expected) ** 2 / expected).sum() < freedom + 4 * np.sqrt(2 * freedom)


def test_rounding_in_the_logits_rarely_changes_a_draw():
    logits = logits_of(50257) / 3
    weights, moved = np.exp(logits), np.exp(logits + logits_of(50257, seed=1) / 300)
    changed = sum(draw(weights, np.random.default_rng(n)) != draw(moved, np.random.default_rng(n)) for n in range(300))
    assert changed < 15


@pytest.mark.parametrize("offset", [-5, 5])
def test_repetition_penalty_is_transformers(offset):
    logits, tokens = logits_of(50) / 10 + offset, [3, 3, 8]
    chooser = sampler(tokens, temperature=0, repetition_penalty=1.7)
    for _ in range(40):
        expected = hf.RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([tokens]), torch.tensor(logits)[None])
        tokens.append(chooser.choose(logits))
        assert tokens[-1] == expected.argmax()
    assert len(set(tokens)) > 3


def test_presence_and_frequency_follow_openais_formula_and_ignore_the_prompt():
    logits, counts = logits_of(50), np.zeros(50)
    chooser = sampler([int(logits.argmax())] * 9, temperature=0, presence_penalty=0.7, frequency_penalty=0.4)
    for _ in range(60):
        token = chooser.choose(logits)
        assert token == (logits - 0.4 * counts - 0.7 * (counts > 0)).argmax()
        counts[token] += 1


@pytest.mark.parametrize("temperature", [1e-300, 1e-6, 1e-3])
def test_a_tiny_temperature_is_greedy(temperature):
    logits = logits_of(300)
    assert sampler(temperature=temperature).choose(logits) == logits.argmax()


@pytest.mark.parametrize("case", [{"temperature": 0}, {"repetition_penalty": 2}, *CASES], ids=str)
@pytest.mark.parametrize(("where", "value"), [(17, np.nan), (17, np.inf), (slice(None), -np.inf)])
def test_unusable_logits_are_an_error_and_not_a_token(case, where, value):
    logits = logits_of(300)
    logits[where] = value
    with pytest.raises(KvportError, match="NaN or infinite"):
        sampler(**case).choose(logits)


def test_scores_are_torchs_log_softmax():
    logits = logits_of(50257)
    expected = torch.tensor(logits).log_softmax(-1)
    chosen, top = score(logits, 11, 5)
    assert chosen == pytest.approx(expected[11].item(), abs=1e-4)
    assert [candidate.token_id for candidate in top] == expected.topk(5).indices.tolist()
    assert [candidate.logprob for candidate in top] == pytest.approx(expected.topk(5).values.tolist(), abs=1e-4)
