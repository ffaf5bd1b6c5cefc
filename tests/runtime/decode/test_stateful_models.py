"""The decode loop on files with fixed-size state, against the same models computed without any."""

import random

import numpy as np
import pytest

import kvport
from kvport import KvportError
from kvport.decode import speculation
from parity import assert_close
from state_files import FIXED, HYBRID, greedy, reference, write_state_file

GREEDY = {"temperature": 0, "max_new_tokens": 10}


@pytest.fixture
def model_of(tmp_path):
    return lambda parts, **facts: kvport.load(write_state_file(tmp_path / "m.onnx", parts, **facts), threads=1)


def text(length, seed=0):
    return list(random.Random(seed).randbytes(length))


def reused(model, prompt):
    result = model.generate(prompt, reuse=True, **GREEDY)
    assert result.token_ids == greedy(prompt, 10, HYBRID)
    return result.reused_tokens


def test_the_file_says_what_a_sequence_takes(model_of):
    fixed, hybrid = model_of(FIXED).info, model_of(HYBRID).info
    assert (fixed.cache, fixed.unbounded, hybrid.unbounded) == ("state", True, False)
    assert fixed.state_bytes(1) == fixed.state_bytes(1000) == 2 * 8 * 4 + 8 * 4 + 8
    assert hybrid.state_bytes(1000) == fixed.state_bytes(1000) + 1000 * 8 * 4


@pytest.mark.parametrize("parts", [FIXED, HYBRID], ids=["fixed", "hybrid"])
def test_a_ragged_batch_that_sequences_join_and_leave(model_of, parts):
    model = model_of(parts)
    prompts = [text(length, length) for length in (600, *range(1, 25))]
    for prompt, result in zip(prompts, model.generate_batch(prompts, **GREEDY), strict=True):
        assert result.token_ids == greedy(prompt, 10, parts)
    assert_close(model.logits(prompts[0]), reference(prompts[0], parts))


def test_a_conversation_reads_only_what_is_new(model_of):
    model, prompt = model_of(HYBRID), text(40)
    assert reused(model, prompt) == 0
    assert [reused(model, prompt), reused(model, prompt)] == [23, 39]
    following = prompt + greedy(prompt, 10, HYBRID) + text(30, 1)
    assert reused(model, following) == 49
    reused(model, text(40, 2))
    assert reused(model, [*following, 0, 0]) == 63  # From a snapshot, though the reply has changed.


def test_a_turn_is_reused_though_the_template_rewrites_the_end_of_its_prompt(model_of):
    model, history = model_of(HYBRID), text(100)
    for turn in range(3):
        assert reused(model, [*history, *b"<think>\n"]) >= (len(history) - 60 - 16 if turn else 0)
        history += text(60, turn)


def test_a_shared_start_is_kept_once_two_prompts_have_parted_there(model_of):
    model = model_of(HYBRID)
    assert [reused(model, text(50) + text(20, seed)) for seed in (1, 2, 3, 4)] == [0, 0, 50, 50]


def test_samples_of_one_prompt_read_it_once(model_of):
    results = model_of(HYBRID).generate_batch([text(700)] * 20, **GREEDY)
    assert [result.reused_tokens for result in results[:16]] == [0] + [699] * 15
    assert {tuple(result.token_ids) for result in results} == {tuple(greedy(text(700), 10, HYBRID))}


def test_rejected_draft_tokens_are_trimmed(model_of, monkeypatch):
    answer, rounds = greedy([1], 80, HYBRID), []

    def propose(self, sequence):
        rounds.append(start := len(sequence.tokens) - 1)
        return [token ^ (position % 7 == 0) for position, token in enumerate(answer)][start:][
            : min(sequence.draft_room, 4)
        ]

    monkeypatch.setattr(speculation.Speculator, "propose", propose)
    assert model_of(HYBRID).generate([1], temperature=0, max_new_tokens=80).token_ids == answer
    assert len(rounds) < 30


@pytest.mark.parametrize("overflow", ["slide", "shift", "continue"])
def test_past_the_context(model_of, overflow):
    window, tokens = text(12), []
    for _ in range(40):
        if len(window) > 16:
            window = {"slide": window[-16:], "shift": window[-8:], "continue": window}[overflow]
        tokens += greedy(window, 1, FIXED)
        window = [*window, tokens[-1]]
    result = model_of(FIXED, context_length=16).generate(text(12), temperature=0, max_new_tokens=40, overflow=overflow)
    assert result.token_ids == tokens
    assert bool(result.notices) == (overflow != "continue")


def test_continue_reads_a_long_prompt_whole_and_needs_an_unbounded_model(model_of):
    result = model_of(FIXED, context_length=16).generate(text(600), overflow="continue", **GREEDY)
    assert result.token_ids == greedy(text(600), 10, FIXED)
    with pytest.raises(KvportError, match=r"cannot be 'continue'.*1,024 tokens"):
        model_of(HYBRID).stream([1], overflow="continue")


def test_scores_are_those_of_the_whole_text(model_of):
    ids = text(300)
    logits = reference(ids, HYBRID).astype(np.float64)
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    assert model_of(HYBRID).score(ids) == pytest.approx(logprobs[range(299), ids[1:]], abs=1e-3)
