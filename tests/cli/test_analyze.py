"""`kvport analyze`, against torch's softmax of the original code's logits."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import kvport
from kvport.analysis import analyze

CASES = Path(__file__).parents[1] / "data" / "checkpoints"


def reference(case):
    expected = np.load(CASES / case / "expected.npz")
    return torch.from_numpy(expected["input_ids"][0]), torch.from_numpy(expected["logits"][0])


def test_the_figures_are_torchs(cli, exported):
    ids, logits = reference("nanogpt-char")
    symbols = pickle.loads((CASES / "nanogpt-char" / "meta.pkl").read_bytes())["itos"]
    prompt = "".join(symbols[token] for token in ids.tolist())
    record = cli.record("analyze", exported("nanogpt-char"), "--prompt", prompt)
    best, surprises = (
        logits[-1].softmax(-1).topk(10),
        torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none"),
    )
    listed = record["top_predictions"]
    assert [(each["token_id"], each["token"]) for each in listed] == [(n, symbols[n]) for n in best.indices.tolist()]
    assert [each["probability"] for each in listed] == pytest.approx(best.values.tolist(), rel=1e-3)
    entropy = torch.distributions.Categorical(logits=logits[-1]).entropy().item()
    assert record["entropy"] == pytest.approx(entropy, abs=1e-4)
    assert [token["surprise"] for token in record["tokens"]] == pytest.approx([None, *surprises.tolist()], abs=1e-3)
    assert record["perplexity"] == pytest.approx(surprises.mean().exp().item(), rel=1e-3)


def test_a_model_that_is_not_causal_gets_no_token_scores(exported):
    ids, logits = reference("cognet-char")
    found = analyze(kvport.load(exported("cognet-char")), ids.tolist(), top=1)
    assert found.top_predictions[0].probability == pytest.approx(logits[-1].softmax(-1).max().item(), rel=1e-3)
    assert found.tokens is found.perplexity is None


def test_the_table_is_plain_and_the_prompt_stays_text(cli, toy):
    toy()
    text = cli.text("analyze", "m", "--prompt", "[bold]$x$[/bold] :smile: \x1b[31m", "--top", 1000)
    assert text.startswith("[bold]$x$[/bold] :smile: \\x1b[31m\n")
    assert "\x1b" not in text
    assert all(label in text for label in ("␣", "↵", "\\xff", "Perplexity", "Entropy"))


def test_long_and_one_token_prompts(cli, toy):
    toy(context_length=4)
    long, end = (cli.record("analyze", "m", "--prompt", prompt) for prompt in ("abcdef", "cdef"))
    assert (long["prompt_tokens"], long["analyzed_tokens"], long["entropy"]) == (6, 4, end["entropy"])
    assert cli.record("analyze", "m", stdin="a")["perplexity"] is None
