"""`kvport score` and `model.score`."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import kvport
from kvport.decode.scoring import SCORED_CHUNK
from kvport.format.manifest import Findings
from kvport.perplexity import measure_perplexity
from toy import ToyCache, chaotic

TEXT = "The pilot paints the bridge.\nThe heron watches the baker. " * 40


def logprob(tokens, token):
    return torch.tensor(chaotic(tokens)).log_softmax(-1)[token].item()


@pytest.mark.slow
@pytest.mark.parametrize(("window", "stride"), [(300, 100), (64, 64), (1024, 512)])
def test_perplexity_is_that_of_transformers_loss_over_the_same_windows(cli, chat_folder, chat_model, window, stride):
    original = transformers.AutoModelForCausalLM.from_pretrained(chat_folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_folder)
    ids, surprise, scored, size, done = torch.tensor([tokenizer.encode(TEXT)]), 0, 0, 0, 0
    for start in range(0, ids.shape[1], stride):
        labels = (part := ids[:, start : start + window]).clone()
        labels[:, : max(done - start, 1)] = -100
        if count := int((labels >= 0).sum()):
            surprise, scored = surprise + original(part, labels=labels).loss.item() * count, scored + count
            size += len(tokenizer.decode(labels[labels >= 0]).encode())
        done = start + part.shape[1]
    Path("é.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    record = cli.record("score", chat_model, "é.txt", "--window", window, "--stride", stride)
    expected = [math.exp(surprise / scored), surprise / math.log(2) / size, scored]
    assert [record[name] for name in ("perplexity", "bits_per_byte", "tokens")] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "facts",
    [{}, {"cache": "none"}, {"findings": Findings(causal=False, length_independent=True, row_independent=True)}],
    ids=["cached", "uncached", "not causal"],
)
def test_each_token_after_the_first_is_scored_also_past_the_context(toy, facts):
    model, ids = toy(context_length=8, **facts), list(b"the quick heron")
    starts = [0] * 7 + [4] * 4 + [8] * 3
    assert model.score(ids) == pytest.approx([logprob(ids[s:n], ids[n]) for n, s in enumerate(starts, 1)], abs=1e-4)
    assert model.score("a") == []


def test_every_window_begins_with_the_start_token(toy):
    model, ids = toy(context_length=8, tokenizer={"kind": "none"}, start_ids=[1]), [1, *b"he quick heron"]
    starts = [0] * 7 + [4] * 4 + [8] * 3
    expected = [logprob([1, *ids[start + 1 : n]], ids[n]) for n, start in enumerate(starts, 1)]
    assert model.score(ids) == pytest.approx(expected, abs=1e-4)
    apart = measure_perplexity(model, [" ".join(map(str, ids))], 8, 8, lambda _: None)
    expected = [logprob([1, *ids[1 if n < 8 else 8 : n]], ids[n]) for n in range(1, len(ids))]
    assert (apart.tokens, apart.perplexity) == (14, pytest.approx(np.exp(-np.mean(expected)), rel=1e-4))


@pytest.mark.slow
def test_a_model_that_is_not_causal_never_sees_the_token_to_predict(exported):
    model = kvport.load(exported("cognet-char"))
    ids = model.tokenizer.encode("The baker")
    expected = [torch.tensor(model.logits(ids[:n])[-1]).log_softmax(-1)[ids[n]].item() for n in range(1, len(ids))]
    assert model.score(ids) == pytest.approx(expected, abs=1e-4)


def test_few_logits_are_held_at_once_and_progress_is_shown(cli, toy, monkeypatch):
    kept, extend = [], ToyCache._extend
    monkeypatch.setattr(ToyCache, "_extend", lambda *given: kept.append(given[-1]) or extend(*given))
    toy(lambda tokens: np.zeros(256, np.float32))
    Path("a.txt").write_text("a" * 3000, encoding="utf-8")
    result = cli.result("score", "m", "a.txt")
    assert "Perplexity: 256.000\nBits per byte: 8.0000\nScored 2,999 tokens" in result.stdout
    assert 0 < min(kept) <= max(kept) == SCORED_CHUNK and "1,500/3,000" in result.stderr


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (b"a", [], "nothing to score"),
        (b"", [], "nothing to score"),
        (b"ab\xff", [], "not UTF-8"),
        (b"ab", ["--window", 9], "2 to 8"),
        (b"ab", ["--window", 4, "--stride", 5], "1 to 4"),
    ],
)
def test_refusals(cli, toy, data, flags, message):
    toy(context_length=8)
    Path("a.txt").write_bytes(data)
    assert message in cli.error("score", "m", "a.txt", *flags)
