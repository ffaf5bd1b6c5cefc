"""The decode loop on exported files, against what the models' original code gave."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import kvport
import kvport_exporter

CASES = Path(__file__).parents[2] / "data" / "checkpoints"


@pytest.fixture(scope="module", params=["nanogpt-char", "rdt-gqa", "cognet-char"])
def case(request, exported):
    return kvport.load(exported(request.param), threads=1), dict(np.load(CASES / request.param / "expected.npz"))


def prompts_of(expected):
    return [expected["input_ids"][length % 2, :length].tolist() for length in (1, 30, 7, 7, 18, 2)]


def test_logits_are_the_originals(case):
    model, expected = case
    logits = model.logits(expected["input_ids"][0])
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, expected["logits"][0], atol=1e-4 * np.abs(expected["logits"]).max())


@pytest.mark.parametrize("speculate", [False, True])
def test_greedy_tokens_are_the_originals_past_the_context(case, speculate):
    model, expected = case
    prompt = expected["greedy_prompt"]
    tokens = expected["greedy_ids"][len(prompt) :].tolist()
    settings = {"temperature": 0, "max_new_tokens": len(tokens), "ignore_eos": True, "overflow": "slide"}
    assert model.generate(prompt, speculate=speculate, **settings).token_ids == tokens


@pytest.mark.parametrize("temperature", [0, 0.9])
def test_each_row_of_a_ragged_batch_equals_its_run_alone(case, temperature):
    model, expected = case
    prompts, settings = prompts_of(expected), {"temperature": temperature, "max_new_tokens": 45, "stop": "z"}
    for prompt, result in zip(prompts, model.generate_batch(prompts, seed=3, **settings), strict=True):
        assert model.generate(prompt, seed=result.seed, speculate=False, **settings).token_ids == result.token_ids


def test_reuse_leaves_the_output_unchanged(case):
    model, expected = case
    settings = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    first, second = expected["input_ids"].tolist()
    for prompt in (first[:24], second[:24], first[:28], first[:20] + second[:3]):
        reusing = model.generate(prompt, reuse=True, **settings)
        assert reusing.token_ids == model.generate(prompt, **settings).token_ids
    assert (reusing.reused_tokens >= 20) == (model.info.cache == "kv")


def test_threads_that_share_a_model_get_what_they_would_alone(case):
    model, expected = case

    def generate(prompt):
        return model.generate(prompt, seed=1, max_new_tokens=25, reuse=len(prompt) > 5).token_ids

    alone = list(map(generate, prompts_of(expected)))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(generate, prompts_of(expected) * 4)) == alone * 4


class Padded(torch.nn.Module):
    """A head wider than the 256 ids of its tokenizer, whose extra ids score highest."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(320, 8)
        self.head = torch.nn.Linear(8, 320)
        self.head.bias.data[256:] = 20

    def forward(self, ids):
        return self.head(self.embedding(ids))


def test_padding_ids_are_never_sampled(tmp_path):
    kvport_exporter.export(Padded().eval(), tmp_path / "padded.onnx", tokenizer="bytes", context=32)
    model = kvport.load(tmp_path / "padded.onnx")
    for temperature in (0, 1, 1000):
        assert max(model.generate("a", temperature=temperature, top_k=0, max_new_tokens=300, seed=0).token_ids) < 256


@pytest.mark.hub
def test_editing_a_paragraph_is_unchanged_by_speculation_and_a_schema_holds(exported):
    model = kvport.load(exported("HuggingFaceTB/SmolLM2-135M-Instruct"))
    prompt = "The ferry leaves the north pier at six, and returns before the tide turns.\n" * 2 + "The ferry"
    guessed, plain = (model.generate(prompt, temperature=0, max_new_tokens=24, speculate=on) for on in (True, False))
    assert guessed.token_ids == plain.token_ids
    assert guessed.text.startswith(" leaves the north pier")
    assert json.loads(model.generate("Is ice cold? ", json_schema={"type": "boolean"}, seed=0).text) in (True, False)
