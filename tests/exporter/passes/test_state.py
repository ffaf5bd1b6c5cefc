"""Each kind of region gets the cheapest state, and the file still gives the module's logits."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import kvport
from kvport.harness import Harness
from kvport_exporter import export
from parity import assert_close, in_pieces, logits_of

MIXERS = runpy.run_path(str(Path(__file__).parents[2] / "user_models" / "mixers.py"))
IDS = np.random.default_rng(0).integers(30, size=(1, 150))

EXPECTED = {  # The ends of the states' names, and an operator that does the work.
    "TrimmedConvolution": ("conv", "CausalConvWithState"),
    "DilatedConvolution": ("conv", "MatMul"),
    "RepeatsTheFirst": ("conv", "GatherElements"),
    "LearnedShift": ("conv", "GatherElements"),
    "RolledShift": ("conv", "Concat"),
    "RolledAndMasked": ("conv", "Concat"),
    "Pooling": ("conv", "ReduceMax"),
    "RunningMaximum": ("recurrent", "Scan"),
    "GateInLogarithms": ("recurrent", "Scan"),
    "DoublingScan": ("recurrent", "Scan"),
    "QuickDecay": ("recurrent", "Scan"),
    "CellFromLearnedStart": ("recurrent", "Scan"),
    "FirstTurnApart": ("recurrent", "Scan"),
    "TwoTurnsBack": ("recurrent", "Scan"),
    "MeanByTurns": ("recurrent", "Scan"),
    "StartKeptInFront": ("recurrent", "Scan"),
    "ChunkMemory": ("conv recurrent", "Scan"),
    "MaskedKernel": ("conv", "CausalConvWithState"),
    "PoolingLayers": ("conv", "ReduceMax"),
    "TransposedConvolution": ("conv", "MatMul"),
    "DownAndUp": ("input", "Conv"),
    "StartsFromTheFirst": ("recurrent", "Scan"),
    "UpdatedInPlace": ("recurrent", "Scan"),
    "BufferOfLayers": ("recurrent", "Scan"),
    "CorrectedAverage": ("recurrent", "Scan"),
    "EveryFifthTurn": ("conv recurrent", "Scan"),
    "NoMemoryAtFirst": ("conv recurrent", "Scan"),
    "RotatingLoop": ("recurrent", "Scan"),
    "RecursiveScan": ("recurrent", "Scan"),
    "RecursiveComplexScan": ("recurrent", "Scan"),
    "ComplexGates": ("recurrent", "Scan"),
    "SweepsInPlace": ("recurrent", "Scan"),
    "SignedLogarithms": ("recurrent", "Scan"),
    "SolvedDeltaRule": ("recurrent", "LinearAttention"),
    "WideDeltaRule": ("recurrent", "LinearAttention"),
    "PaddedBeforeProjecting": ("recurrent", "LinearAttention"),
    "LastMarked": ("input", "GatherElements"),
    "Retention": ("recurrent", "LinearAttention"),
    "SharedKeysInFloat64": ("recurrent", "LinearAttention"),
    "NormalisedLinearAttention": ("recurrent", "LinearAttention"),
    "StabilisedGates": ("conv recurrent", "LinearAttention"),
    "GatedDeltaLoop": ("recurrent", "LinearAttention"),
    "ComplexKernel": ("input", "Conv"),
    "BlockedAttention": ("input", "Softmax"),
    "DocumentMask": ("recurrent key value", "CumSum"),
    "OwnValueApart": ("conv recurrent", "LinearAttention"),
    "ReadBeforeWriting": ("conv recurrent", "LinearAttention"),
    "GatedByTheFirst": ("recurrent", "CumSum"),
    "SumUnderVmap": ("recurrent", "CumSum"),
    "MeanOfPrefixes": ("recurrent", "LinearAttention"),
    "FadingPrefixes": ("recurrent", "LinearAttention"),
    "WindowByTurns": ("conv", "ReduceMax"),
    "TurnsByListsOfIndices": ("recurrent", "Scan"),
    "MedianOfStrides": ("conv", "TopK"),
    "OverflowMended": ("recurrent", "LinearAttention"),
    "PowerOfTwoFft": ("input", "Conv"),
    "DoubledFft": ("input", "Conv"),
}


def exported(name, folder, context=150, **options):
    torch.manual_seed(0)
    original = MIXERS["LanguageModel"](MIXERS[name]()).eval()
    export(original, folder / "model.onnx", tokenizer="none", context=context, **options)
    return original, folder / "model.onnx"


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_region(name, tmp_path):
    original, path = exported(name, tmp_path)
    info, (states, operator) = kvport.load(path).info, EXPECTED[name]
    assert (info.cache, info.context_length) == ("state", 150), info.cache_reason
    assert {state.input.rpartition(".")[2] for state in info.states} == set(states.split())
    assert operator in info.operators
    assert info.batched, info.notes
    assert ("run again" in " ".join(info.notes)) == (name in ("BlockedAttention", "DownAndUp", "LastMarked"))
    assert_close(in_pieces(path, IDS[0], [1, 13, 1, 1, 30]), logits_of(original, IDS)[0])


def test_idle_steps_are_dropped(tmp_path):
    original, path = exported("IdleSteps", tmp_path)
    assert not {"Max", "Min", "Mul"} & set(kvport.load(path).info.operators)
    assert_close(in_pieces(path, IDS[0], [5, 1]), logits_of(original, IDS)[0])


@pytest.mark.slow
def test_attention_in_a_loop_over_positions_is_fused(tmp_path):
    original, path = exported("AttentionByTurns", tmp_path)
    info = kvport.load(path).info
    assert (info.cache, info.fused["attention"], info.batched) == ("kv", 1, True)
    assert_close(in_pieces(path, IDS[0], [1, 13, 1]), logits_of(original, IDS)[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MIXERS if name.startswith("Far")])
def test_a_table_that_sets_in_past_what_is_verified(name, tmp_path):
    ids = np.random.default_rng(0).integers(30, size=(1, MIXERS["FAR"] + 100))
    original, path = exported(name, tmp_path, ids.size)
    assert kvport.load(path).info.cached
    assert_close(kvport.load(path).logits(ids[0].tolist()), logits_of(original, ids)[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["TrimmedConvolution", "GatedDeltaLoop"])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"standard_ops": True}, 1e-4), ({"precision": "fp16"}, 1e-2), ({"precision": "int4"}, 0.2)],
    ids=["standard", "fp16", "int4"],
)
def test_other_operators_and_precisions(name, options, tolerance, tmp_path):
    original, path = exported(name, tmp_path, **options)
    has_kernel = EXPECTED[name][1] in kvport.load(path).info.operators
    assert has_kernel == ("standard_ops" not in options)
    assert_close(in_pieces(path, IDS[0], [5, 1]), logits_of(original, IDS)[0], tolerance)


@pytest.mark.parametrize("standard_ops", [False, True])
def test_a_last_convolution_reads_only_its_reach_of_a_prompt(standard_ops, tmp_path, monkeypatch):
    monkeypatch.setenv("KVPORT_DEBUG", str(tmp_path / "graphs"))
    original, path = exported("TrimmedConvolution", tmp_path, standard_ops=standard_ops)
    (fused,) = (tmp_path / "graphs").glob("*last-positions.txt")
    assert "[B, kept_length + 2, 16] = CausalConv" in fused.read_text(encoding="utf-8")
    cache, expected = Harness(path).open_cache(), logits_of(original, IDS)[0]
    slot = cache.add()
    for stop, keep in [(2, 1), (30, 1), (33, 2), (50, 4), (51, 1)]:
        (found,) = cache.extend([slot], [IDS[0, len(slot.tokens) : stop].tolist()], keep)
        assert_close(found, expected[stop - keep : stop])


@pytest.mark.slow
def test_a_loop_goes_on_past_its_context(tmp_path):
    original, path = exported("CellFromLearnedStart", tmp_path)
    prompt = IDS[0, :140].tolist()
    tokens = kvport.load(path).generate(prompt, temperature=0, max_new_tokens=30, overflow="continue").token_ids
    assert logits_of(original, [prompt + tokens])[0, 139:-1].argmax(-1).tolist() == tokens


def test_a_context_that_was_cut_short_is_not_unbounded(tmp_path):
    class Changes(torch.nn.Module):
        def forward(self, x):
            return x.cumsum(1) * torch.where(torch.arange(x.shape[1]).max() < 40, 1.0, 2.0)

    export(MIXERS["LanguageModel"](Changes()), tmp_path / "model.onnx", tokenizer="none", context=100)
    info = kvport.load(tmp_path / "model.onnx").info
    assert (info.cache, info.context_length, info.unbounded) == ("state", 40, False)
    assert "--cache none" in " ".join(info.notes)
