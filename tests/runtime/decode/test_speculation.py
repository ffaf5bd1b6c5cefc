"""Speculative decoding changes the number of passes, and not the tokens."""

import pytest

from kvport.format.manifest import Findings
from toy import chaotic, copying, plain_greedy, reciting

PARAGRAPH = (
    "A cache holds the keys and values of every token so far, which spares each step from reading them again. "
    "Guessing several words ahead pays when an answer quotes its question, because one pass checks them all. "
)


def cost(passes):
    """In single passes, by what an int8 model takes for 2, 4 and 8 tokens: 1.2, 1.7 and 2.8."""
    return sum(1 + 0.25 * (count - 1) for (count,) in passes)


@pytest.mark.parametrize("strength", [3, 7, 50])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 1.0},
        {"temperature": 0.8, "top_k": 5, "repetition_penalty": 1.05, "frequency_penalty": 0.01},
        {"temperature": 0.7, "stop": "ag"},
        {"temperature": 0.7, "overflow": "shift", "max_new_tokens": 400},
    ],
    ids=str,
)
def test_output_for_a_seed_is_the_same_with_and_without(toy, strength, settings):
    model = toy(copying(strength), context_length=300, eos_ids=[ord("Q")])
    for seed in range(3):
        drafted, plain = (model.generate(PARAGRAPH, seed=seed, speculate=on, **settings) for on in (True, False))
        assert (drafted.token_ids, drafted.text) == (plain.token_ids, plain.text)
        assert drafted.finish_reason == plain.finish_reason


def test_accepted_and_rejected_drafts_give_the_plain_loops_tokens(toy):
    model = toy(copying(7))
    result = model.generate(PARAGRAPH, temperature=0, max_new_tokens=300)
    assert result.token_ids == plain_greedy(copying(7), PARAGRAPH.encode(), 300)
    assert len(model.passes) < 250
    assert sum(count for (count,) in model.passes[1:]) > 300


def test_copying_takes_few_passes(toy):
    model = toy(lambda tokens: reciting(PARAGRAPH)(tokens[len(PARAGRAPH) - 1 :]), precision="int8")
    assert model.generate(PARAGRAPH, max_new_tokens=len(PARAGRAPH)).text == PARAGRAPH
    assert cost(model.passes[1:]) < len(PARAGRAPH) / 2.5


@pytest.mark.parametrize("top_k", [1, 3, 26])
def test_misses_cost_little(toy, top_k):
    model = toy(chaotic, precision="int8")
    model.generate(PARAGRAPH, max_new_tokens=1000, top_k=top_k, seed=0)
    assert cost(model.passes[1:]) < 1000 * 1.02


def test_a_draft_token_past_the_end_token_is_dropped(toy):
    model = toy(copying(50), eos_ids=[ord("!")])
    result = model.generate("abcdefghijklmnopqrstuvwxyz! abc", temperature=0)
    assert (result.text, result.finish_reason) == ("defghijklmnopqrstuvwxyz", "stop")


@pytest.mark.parametrize(
    "facts", [{"cache": "none"}, {"findings": Findings(causal=True, length_independent=False, row_independent=True)}]
)
def test_no_draft_tokens_where_later_tokens_could_change_a_position(toy, facts):
    model = toy(copying(50), **facts)
    model.generate("abcabcabc", max_new_tokens=30)
    assert model.passes[1:] == [[1]] * 29
