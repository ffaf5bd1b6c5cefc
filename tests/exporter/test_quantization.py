"""Smaller files, judged against the float original."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import kvport
from kvport_exporter import export
from kvport_exporter.api.dump import packed_arrays
from kvport_exporter.ir.packed import from_groups
from kvport_exporter.passes.quantize.rounding import Compensation, to_nearest
from parity import assert_close, in_pieces, logits_of

TESTS = Path(__file__).parents[1]
CASES = TESTS / "data" / "checkpoints"
STYLES = runpy.run_path(str(TESTS / "user_models" / "styles.py"))


def kl(expected, found):
    wanted, got = (torch.as_tensor(logits).log_softmax(-1) for logits in (expected, found))
    return float((wanted.exp() * (wanted - got)).sum(-1).mean())


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 1e-3), ("int8", 0.01), ("int4", 0.3)])
@pytest.mark.parametrize("name", ["nanogpt-char", "rdt-mla", "cognet-char", "reallm-fire-parallel", "gptq-int4"])
def test_close_to_the_original(name, precision, limit, exported):
    path, expected = exported(name, precision=precision), np.load(CASES / name / "expected.npz")
    info = kvport.load(path).info
    assert info.precision == precision
    assert info.quality.kl <= limit
    assert path.stat().st_size <= exported(name).stat().st_size * (1.01 if name == "gptq-int4" else 0.9)
    for sizes in [[1], [7]] if info.cache == "kv" else [[1000]]:
        assert kl(expected["logits"][0], in_pieces(path, expected["input_ids"][0], sizes)) <= limit


@pytest.mark.parametrize("options", [{}, {"standard_ops": True}, {"device": "cuda"}], ids=str)
def test_odd_widths_experts_and_routers(options, tmp_path):
    torch.manual_seed(0)
    original, ids = STYLES["MixtureOfExperts"](width=100, block_size=12), np.arange(12)[None]
    original.mlps[1] = STYLES["Stack"].mlp(original)
    export(original, tmp_path / "model.onnx", precision="int4", calibration="none", **options)
    assert kl(logits_of(original, ids)[0], in_pieces(tmp_path / "model.onnx", ids[0], [5, 1])) < 0.02
    shapes = [(matrix.rows, matrix.columns) for matrix in kvport.load(tmp_path / "model.onnx").info.packed.values()]
    assert shapes.count((32, 100)) == 32  # The experts' first layers, and not the router, which has their shape.


def test_a_fixed_window_can_be_calibrated(tmp_path):
    report = export(STYLES["LoopOverPrefixes"](block_size=8), tmp_path / "model.onnx", precision="int4")
    assert report.fixed_window
    assert 0 < report.quality.kl < 0.02


def test_calibration_beats_rounding_to_nearest(exported, tmp_path):
    expected = np.load(CASES / "nanogpt-char" / "expected.npz")
    text = tmp_path / "text.txt"
    text.write_text(
        kvport.load(exported("nanogpt-char")).generate("", max_new_tokens=3000, overflow="shift", seed=5).text,
        encoding="utf-8-sig",
    )

    def divergence(**options):
        model = kvport.load(exported("nanogpt-char", precision="int4", **options))
        return np.mean(
            [
                kl(logits, model.logits(ids))
                for ids, logits in zip(expected["input_ids"], expected["logits"], strict=True)
            ]
        )

    assert max(divergence(), divergence(calibration_text=text)) < 0.7 * divergence(calibration="none")


def test_compensation_lowers_the_error_of_the_outputs():
    torch.manual_seed(0)
    weight, inputs = torch.randn(40, 150), torch.randn(2000, 20) @ torch.randn(20, 150) + 0.3 * torch.randn(2000, 150)
    plain, compensated = to_nearest(weight, 4, 64), Compensation(inputs.T @ inputs).round(weight, 64)
    errors = [(inputs @ (packed.dequantize() - weight).T).square().mean() for packed in (plain, compensated)]
    assert errors[1] < 0.2 * errors[0]


@pytest.mark.parametrize(
    ("width", "size", "shuffled"), [(64, 32, False), (70, 32, False), (96, 24, True), (40, 8, False), (600, 600, False)]
)
def test_any_grouping_becomes_legal_blocks(width, size, shuffled):
    torch.manual_seed(0)
    groups = (torch.randperm(width) if shuffled else torch.arange(width)) // size
    codes, zeros = (torch.randint(16, (5, count), dtype=torch.uint8) for count in (width, int(groups.max()) + 1))
    scales, x = torch.rand(zeros.shape), torch.randn(width)
    packed, columns = from_groups(codes, scales, zeros, groups, 4)
    expected = ((codes.float() - zeros[:, groups]) * scales[:, groups]) @ x
    torch.testing.assert_close(
        packed.dequantize() @ (x if columns is None else x[columns]), expected, atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize("standard_ops", [False, True])
@pytest.mark.parametrize(("precision", "error"), [("int8", 0.005), ("int4", 0.15)])
def test_dump_gives_the_weights_back(precision, error, standard_ops, tmp_path):
    torch.manual_seed(0)
    original = torch.nn.Sequential(torch.nn.Embedding(40, 150), torch.nn.Linear(150, 33), torch.nn.Linear(33, 40))
    options = {"precision": precision, "calibration": "none", "standard_ops": standard_ops}
    export(original, tmp_path / "model.onnx", context=8, quantization_data_file=tmp_path / "dump.npz", **options)
    arrays = np.load(tmp_path / "dump.npz")
    assert set(arrays) == set(packed_arrays(tmp_path / "model.onnx"))
    for index, layer in enumerate(original):
        codes, scales, zeros, block = (
            arrays[f"matrix{index}.{part}"] for part in ("codes", "scales", "zero_points", "block")
        )
        blocks = np.arange(codes.shape[1]) // block
        assert_close((codes.astype(float) - zeros[:, blocks]) * scales[:, blocks], layer.weight.detach().numpy(), error)


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"precision": "int8", "device": "cuda"}], ids=str)
def test_overflow_of_float16_is_caught(options, tmp_path):
    torch.manual_seed(0)
    original = STYLES["Stack"]()
    with torch.no_grad():
        original.mlps[0][0].weight *= 1000
        original.mlps[0][2].weight *= 1000
    with pytest.raises(kvport.KvportError, match=r"overflows float16.*styles.py.*--precision fp32"):
        export(original, tmp_path / "model.onnx", **options)
    assert export(original, tmp_path / "model.onnx", precision="int8").quality.kl < 0.01
