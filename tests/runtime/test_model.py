"""The Python interface of a loaded model."""

import json
import pickle

import numpy as np
import pytest

from kvport import KvportError
from kvport.analysis import analyze
from kvport.decode.scoring import SCORED_CHUNK
from toy import chaotic, plain_greedy, reciting


def test_the_end_token_stops_and_is_not_part_of_the_result(toy):
    model = toy(reciting("hi"), eos_ids=[0])
    result = model.generate("x")
    assert (result.text, result.token_ids, result.finish_reason) == ("hi", [104, 105], "stop")
    result = model.generate("x", ignore_eos=True, max_new_tokens=4)
    assert (result.token_ids, result.finish_reason) == ([104, 105, 0, 0], "length")


def test_zero_tokens_and_zero_prompts_cost_no_pass(toy):
    model = toy()
    assert model.generate("x", max_new_tokens=0).token_ids == []
    assert model.generate_batch([]) == []
    assert model.passes == []


def test_unset_settings_take_the_files_defaults(toy):
    model = toy(defaults={"temperature": 0, "max_new_tokens": 5})
    assert model.generate("x").token_ids == plain_greedy(chaotic, b"x", 5)


def test_an_empty_prompt_becomes_the_start_ids(toy):
    assert toy(start_ids=[10]).generate("", temperature=0).token_ids == plain_greedy(chaotic, [10], 256)
    with pytest.raises(KvportError, match="no start token"):
        toy().generate([])


@pytest.mark.parametrize(
    ("prompt", "message"),
    [([256], "256 is out of range"), ([-1], "-1 is out"), ([1.5], "token ids"), ([[1]], "flat"), (b"x", "str or")],
)
def test_a_bad_prompt_is_refused_at_the_call(toy, prompt, message):
    with pytest.raises(KvportError, match=message):
        toy().stream(prompt)


def test_one_string_is_not_a_batch_of_characters(toy):
    with pytest.raises(KvportError, match="list of prompts"):
        toy().generate_batch("abc")


def test_a_sampled_row_is_its_run_alone_and_repeats_are_new_samples(toy):
    model, given = toy(), {"max_new_tokens": 12}
    prompts = ["a", "bb", "a", "a", *map(str, range(30))]
    results = model.generate_batch(prompts, seed=5, **given)
    assert len({result.text for result in results}) == len(prompts)
    assert results[1].text == model.generate("bb", seed=5, **given).text
    for prompt, result in zip(prompts, results, strict=True):
        assert model.generate(prompt, seed=result.seed, **given).text == result.text


def test_different_prompts_draw_independently_under_one_seed(toy):
    model = toy(lambda tokens: np.zeros(256, np.float32))
    first, second = model.generate_batch(["a", "b"], seed=1, max_new_tokens=8)
    assert first.token_ids != second.token_ids


def test_without_a_seed_the_result_says_which_was_used(toy):
    model = toy(defaults={"max_new_tokens": 20})
    first, second = model.generate("a"), model.generate("a")
    assert first.text != second.text
    assert model.generate("a", seed=first.seed).text == first.text


@pytest.mark.parametrize("length", [5, 16, 40])
def test_slide_reruns_the_last_window_and_says_so_once(toy, length):
    prompt = list(range(length))
    events = list(toy(context_length=16).events([prompt], temperature=0, max_new_tokens=30))
    assert events[-1].result.token_ids == plain_greedy(chaotic, prompt, 30, context=16)
    (notice,) = (event.notice for event in events if event.notice)
    assert "shift" in notice
    assert events[-1].result.notices == (notice,)


def test_shift_drops_the_older_half(toy):
    tokens, window = [], [1, 2, 3]
    for _ in range(40):
        window = window[-8:] if len(window) > 16 else window
        window.append(int(chaotic(window).argmax()))
        tokens.append(window[-1])
    model = toy(context_length=16)
    assert model.generate([1, 2, 3], temperature=0, max_new_tokens=40, overflow="shift").token_ids == tokens


def test_overflow_stop_ends_at_the_context_and_refuses_more(toy):
    model = toy(context_length=16, defaults={"overflow": "stop"})
    results = model.generate_batch([[1] * 10, [1] * 16])
    assert [(len(result.token_ids), result.finish_reason) for result in results] == [(6, "length"), (1, "length")]
    with pytest.raises(KvportError, match="has 17 tokens and this model holds 16"):
        model.stream([1] * 17)


def test_events_carry_the_models_own_scores(toy):
    event, _ = toy().events(["a"], top=3, max_new_tokens=1, temperature=5, seed=0)
    logits = chaotic(b"a").astype(np.float64)
    logprobs = logits - np.log(np.exp(logits).sum())
    assert event.logprob == pytest.approx(logprobs[event.token_id], abs=1e-5)
    assert [candidate.token_id for candidate in event.top] == np.argsort(-logits)[:3].tolist()


def test_analysis_holds_the_logits_of_few_positions_at_a_time(toy):
    model, ids = toy(), list(range(150)) * 2
    analysis = analyze(model, ids, top=1)
    assert max(count for (count,) in model.passes) == SCORED_CHUNK
    assert analysis.top_predictions[0].token_id == chaotic(ids).argmax()
    logits = chaotic(ids[:200]).astype(np.float64)
    assert analysis.tokens[200].surprise == pytest.approx(np.log(np.exp(logits).sum()) - logits[ids[200]], abs=1e-5)


def test_a_second_turn_reads_only_its_new_tokens(toy):
    model, given = toy(), {"temperature": 0, "max_new_tokens": 10, "reuse": True}
    conversation = "hello" + model.generate("hello", **given).text + " and then"
    model.passes.clear()
    result = model.generate(conversation, **given)
    assert (result.reused_tokens, model.passes[0]) == (14, [10])
    assert result.token_ids == plain_greedy(chaotic, conversation.encode(), 10)


def test_streams_can_be_interleaved_and_abandoned(toy):
    model, given = toy(), {"temperature": 0, "max_new_tokens": 10}
    pairs = list(zip(model.stream("a", **given), model.stream("b", **given), strict=True))
    assert [ord(one) for _, one in pairs] == plain_greedy(chaotic, b"b", 10)
    abandoned = model.stream("c", **given)
    next(abandoned)
    abandoned.close()
    model.passes.clear()
    assert model.generate("a", **given).token_ids == plain_greedy(chaotic, b"a", 10)
    assert all(len(counts) == 1 for counts in model.passes)


def test_nan_logits_are_an_error_and_the_model_stays_usable(toy):
    model = toy(lambda tokens: chaotic(tokens) * (np.nan if tokens[0] == 1 else 1))
    for call in (model.generate, model.logits):
        with pytest.raises(KvportError, match="NaN"):
            call([1])
    assert model.generate([2], temperature=0, max_new_tokens=3).token_ids == plain_greedy(chaotic, [2], 3)


@pytest.mark.parametrize(("prompt", "message"), [([1], "NaN"), ([1] * 17, "has 17 tokens")])
def test_an_error_keeps_its_message_between_processes(toy, prompt, message):
    with pytest.raises(KvportError) as raised:
        toy(lambda tokens: chaotic(tokens) * np.nan, context_length=16).generate(prompt, overflow="stop")
    assert message in str(pickle.loads(pickle.dumps(raised.value)))


@pytest.mark.parametrize("seed", range(5))
def test_a_schema_shapes_the_text_and_ends_it(toy, seed):
    schema = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 9, "maxItems": 9}
    result = toy().generate("x", json_schema=schema, seed=seed)
    colours = json.loads(result.text)
    assert (len(colours), result.finish_reason) == (9, "stop")
    assert set(colours) <= {"red", "green"}


@pytest.mark.parametrize(
    ("tokenizer", "kept"),
    [
        ({"kind": "characters", "pieces": list(map(chr, range(256))), "prefix_ids": [1]}, [1]),
        ({"kind": "characters", "pieces": list(map(chr, range(256))), "silent_ids": [1]}, [1]),
        ({"kind": "bytes"}, []),
    ],
    ids=["added by the tokenizer", "added by a template", "plain text"],
)
@pytest.mark.parametrize("length", [3, 40])
def test_shift_keeps_a_start_token_first(toy, tokenizer, kept, length):
    prompt = window = list(range(1, length + 1))
    tokens = []
    for _ in range(40):
        window = kept + window[len(kept) - 8 :] if len(window) > 16 else window
        tokens.append(int(chaotic(window).argmax()))
        window = [*window, tokens[-1]]
    model = toy(context_length=16, tokenizer=tokenizer, start_ids=[1])
    assert model.generate(prompt, temperature=0, max_new_tokens=40, overflow="shift").token_ids == tokens
