"""Every reference case, against what its original code gave."""

import json
from pathlib import Path

import numpy as np
import pytest

import kvport
from kvport.backend.session import Session
from kvport.cache import open_cache
from kvport_exporter import export
from parity import assert_close, in_pieces, stock_logits

CASES = Path(__file__).parents[1] / "data" / "checkpoints"
FACTS = {path.parent.name: json.loads(path.read_text(encoding="utf-8")) for path in sorted(CASES.glob("*/case.json"))}
USABLE = [name for name, facts in FACTS.items() if facts.get("deterministic", True)]
CACHED = [name for name in USABLE if FACTS[name]["causal"] and FACTS[name].get("length_independent", True)]
OVERRIDES = [(name, key) for name, facts in FACTS.items() for key in facts.get("overrides", {})]


def tolerance(name):
    return 1e-2 if FACTS[name]["family"] == "teq" or name == "reallm-quant-activations" else 1e-4


def assert_as_expected(path, name, file="expected.npz"):
    expected = np.load(CASES / name / file)
    assert_close(stock_logits(path, expected["input_ids"]), expected["logits"], tolerance(name))
    prompt, tokens = expected["greedy_prompt"], expected["greedy_ids"].tolist()
    settings = {"temperature": 0, "max_new_tokens": len(tokens) - len(prompt), "ignore_eos": True, "overflow": "slide"}
    assert kvport.load(path, threads=1).generate(prompt, **settings).token_ids == tokens[len(prompt) :]


@pytest.mark.parametrize("name", USABLE)
def test_logits_and_greedy_ids(name, exported):
    assert_as_expected(exported(name), name)
    info = kvport.load(exported(name)).info
    assert info.cache == ("kv" if name in CACHED else "none")
    assert info.findings.causal == FACTS[name]["causal"]
    assert info.findings.row_independent == FACTS[name].get("batch_independent", True)


@pytest.mark.parametrize(("name", "key"), OVERRIDES)
def test_override(name, key, tmp_path):
    override = FACTS[name]["overrides"][key]
    export(CASES / name, tmp_path / "model.onnx", overrides={key: override["value"]})
    assert_as_expected(tmp_path / "model.onnx", name, override["file"])


@pytest.mark.parametrize("name", CACHED)
def test_steps_chunks_and_padded_rows(name, exported):
    expected = np.load(CASES / name / "expected.npz")
    ids, logits = expected["input_ids"], expected["logits"]
    for sizes in ([1], [5, 1, 9, 2]):
        assert_close(in_pieces(exported(name), ids[0], sizes), logits[0], tolerance(name))
    padded = stock_logits(exported(name), ids, [7, ids.shape[1]])
    assert_close(padded[0, :7], logits[0, :7], tolerance(name))
    assert_close(padded[1], logits[1], tolerance(name))


def test_random_model_is_refused(tmp_path):
    with pytest.raises(kvport.KvportError, match="random"):
        export(CASES / "reallm-gate", tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_uncausal_model_says_why_and_runs_from_one_token(exported):
    model = kvport.load(exported("cognet-char"))
    assert "not causal" in model.info.cache_reason
    assert "cognet.py:" in model.info.cache_reason
    assert len(model.generate([5], max_new_tokens=3, ignore_eos=True).token_ids) == 3


def test_each_loop_has_its_own_entry(tmp_path):
    sizes = FACTS["rdt-mla"]["true_hyperparameters"]
    report = export(CASES / "rdt-mla", tmp_path / "model.onnx", overrides={"n_loops": 5})
    assert report.fused["attention"] == sizes["prelude_layers"] + 5 + sizes["coda_layers"]


@pytest.mark.parametrize("name", ["gptq-int4", "teq-int4-asym", "rtn-int8"])
def test_arrived_weights_stay_packed(name, exported):
    info = kvport.load(exported(name)).info
    assert info.packed
    assert ("MatMulNBits" in info.operators) == ("int4" in name)  # 8 bits have no kernel for float activations.
    assert {matrix.bits for matrix in info.packed.values()} == {8 if "int8" in name else 4}


@pytest.mark.parametrize("name", ["nanogpt-char", "reallm-fire-parallel"], ids=["fused", "unfused"])
def test_a_reused_buffer_keeps_no_trace(name, exported):
    expected = np.load(CASES / name / "expected.npz")
    ids, logits = expected["input_ids"].tolist(), expected["logits"]
    cache = open_cache(Session(exported(name), threads=1))
    rows = [cache.add(), cache.add()]
    cache.extend(rows, ids)
    for row in rows:
        poisoned = cache.save(row)
        for state in poisoned.states:
            state.fill(np.nan)
        cache.restore(row, poisoned, len(poisoned.tokens))
        cache.trim(row, 0)
    cache.extend(rows, [ids[0][:3], ids[1][:11]])
    short, long = cache.extend(rows, [ids[0][3:4], ids[1][11:12]])
    assert_close(short, logits[0, 3:4])
    assert_close(long, logits[1, 11:12])


@pytest.mark.parametrize("name", ["nanogpt-char", "reallm-fire-parallel"], ids=["fused", "unfused"])
def test_rows_that_come_go_and_rewind_at_random(name, exported):
    expected = np.load(CASES / name / "expected.npz")
    ids, logits, rng = expected["input_ids"].tolist(), expected["logits"], np.random.default_rng(0)
    cache, texts = open_cache(Session(exported(name), threads=1)), {}
    for _ in range(200):
        if len(texts) < 6:
            texts[cache.add()] = int(rng.integers(2))
        chosen = [row for row in texts if rng.random() < 0.6]
        for row in chosen:
            if len(row.tokens) == len(ids[0]) or rng.random() < 0.1:
                cache.trim(row, int(rng.integers(len(row.tokens) or 1)))
        new = [ids[texts[row]][len(row.tokens) :][: rng.choice([1, 1, 1, 4])] for row in chosen]
        for row, found in zip(chosen, cache.extend(chosen, new, 0), strict=True):
            assert_close(found, logits[texts[row], : len(row.tokens)][-len(found) :])
        if chosen and rng.random() < 0.3:
            cache.remove(chosen[0])
            del texts[chosen[0]]
