"""Our files in the hands of other programs."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import onnxruntime_genai as genai
import pytest
from onnx.reference import ReferenceEvaluator

import kvport
from kvport_exporter import export
from parity import assert_close, first_pass_feed, in_pieces

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests" / "data" / "checkpoints"


@pytest.mark.parametrize(
    "name", ["nanogpt-char", "reallm-rope-gqa", "reallm-window-swiglu-spm", "reallm-fire-parallel", "gptq-int4"]
)
def test_standard_operators(name, exported):
    path, expected = exported(name, standard_ops=True), np.load(CASES / name / "expected.npz")
    ids, logits, tolerance = expected["input_ids"], expected["logits"], 1e-2 if "int4" in name else 1e-4
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert_close(in_pieces(path, ids[0], [6, 1]), logits[0], tolerance)

    reference, feed = (
        ReferenceEvaluator(model),
        first_pass_feed(onnxruntime.InferenceSession(path).get_inputs(), ids[:, :9]),
    )
    first, *presents = reference.run(None, feed)
    feed |= {
        name.replace("present", "past_key_values"): past
        for name, past in zip(reference.output_names[1:], presents, strict=True)
    }
    feed |= {
        "input_ids": ids[:, 9:10],
        "position_ids": np.full((2, 1), 9),
        "attention_mask": np.ones((2, 10), np.int64),
    }
    assert_close(np.concatenate([first, reference.run(["logits"], feed)[0]], 1), logits[:, :10], tolerance)


def test_the_loop_in_the_manual(exported, tmp_path, monkeypatch):
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "file-format.md").read_text(encoding="utf-8"), re.DOTALL
    )
    shutil.copy(exported("nanogpt-char"), tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code, names)
    assert (
        names["tokens"][3:]
        == kvport.load("model.onnx").generate(names["tokens"][:3], temperature=0, max_new_tokens=20).token_ids
    )


@pytest.mark.parametrize(
    ("source", "prompt", "options"),
    [
        (CASES / "nanogpt-char", "3 belsa", {}),
        (CASES / "rdt-gqa", "The miner", {"precision": "int8"}),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", "Once upon a time", {}, marks=pytest.mark.hub),
    ],
    ids=["characters", "int8", "smollm2"],
)
def test_genai_gives_our_tokens(source, prompt, options, tmp_path):
    export(source, tmp_path / "out", layout="folder", **options)
    ours = kvport.load(tmp_path / "out").generate(prompt, temperature=0, max_new_tokens=24)
    model = genai.Model(str(tmp_path / "out"))
    tokenizer, parameters = genai.Tokenizer(model), genai.GeneratorParams(model)
    ids = tokenizer.encode(prompt)
    parameters.set_search_options(do_sample=False, max_length=len(ids) + 24)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(ids)
    while not generator.is_done():
        generator.generate_next_token()
    assert generator.get_sequence(0)[len(ids) :].tolist() == ours.token_ids
    assert tokenizer.decode(ours.token_ids) == ours.text


@pytest.mark.parametrize("standard_ops", [False, True])
def test_a_padded_batch_is_right_or_an_error(standard_ops, tmp_path):
    export(CASES / "nanogpt-char", tmp_path / "out", layout="folder", standard_ops=standard_ops, eos_token_id=36)
    prompts = [[5, 6, 7, 8, 9, 10, 11], [12, 13, 14]]
    session = onnxruntime.InferenceSession(tmp_path / "out" / "onnx" / "model.onnx")
    on_the_left = first_pass_feed(session.get_inputs(), np.array([prompts[0], [36] * 4 + prompts[1]]))
    on_the_left["attention_mask"] = np.array([[1] * 7, [0] * 4 + [1] * 3])
    with pytest.raises(Exception, match="cannot take this padded batch"):
        session.run(None, on_the_left)

    model = genai.Model(str(tmp_path / "out"))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(do_sample=False, max_length=9, batch_size=2)
    generator, on_the_right = genai.Generator(model, parameters), np.array([prompts[0], prompts[1] + [36] * 4])
    if standard_ops:
        with pytest.raises(RuntimeError, match="cannot take this padded batch"):
            generator.append_tokens(on_the_right)
        return
    generator.append_tokens(on_the_right)
    while not generator.is_done():
        generator.generate_next_token()
    alone = [kvport.load(tmp_path / "out").generate(ids, temperature=0, max_new_tokens=2).token_ids for ids in prompts]
    assert [generator.get_sequence(row)[7:].tolist() for row in (0, 1)] == alone


def test_a_folder_is_replaced_only_if_it_is_ours(tmp_path):
    for _ in range(2):
        export(CASES / "nanogpt-char", tmp_path / "out", layout="folder")
    with pytest.raises(kvport.KvportError, match="holds other files"):
        export(CASES / "nanogpt-char", tmp_path, layout="folder")
    with pytest.raises(kvport.KvportError, match="needs a cache"):
        export(CASES / "cognet-char", tmp_path / "other", layout="folder")
    assert os.listdir(tmp_path) == ["out"]
