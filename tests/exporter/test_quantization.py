"""Smaller files, judged against the float original."""

import copy
import runpy
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch

import kvport
from graphs import WithHead, some_ids, traced
from kvport_exporter import export
from kvport_exporter.api.dump import packed_arrays
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.packed import from_groups
from kvport_exporter.passes.quantize.gptq import Gptq, calibrate
from kvport_exporter.passes.quantize.rounding import to_nearest
from kvport_exporter.passes.quantize.sensitivity import position_groups
from kvport_exporter.progress import silent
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


def correlated_inputs(width):
    torch.manual_seed(0)
    return torch.randn(2000, 20) @ torch.randn(20, width) + 0.3 * torch.randn(2000, width)


def test_gptq_lowers_the_error_of_the_outputs_and_reports_it():
    inputs, weight = correlated_inputs(150), torch.randn(40, 150)
    packed, reported = Gptq(inputs.T @ inputs).round(weight, 64)
    plain, errors = (
        (inputs @ (one.dequantize() - weight).T).square().sum(0) for one in (to_nearest(weight, 4, 64), packed)
    )
    assert errors.sum() < 0.2 * plain.sum()
    torch.testing.assert_close(reported, errors, rtol=1e-3, atol=0)


def test_gptq_gives_the_codes_of_the_papers_algorithm():
    inputs, weight = correlated_inputs(70), torch.randn(30, 70)
    hessian = inputs.T @ inputs
    packed, _ = Gptq(hessian).round(weight, 32)
    inverse = torch.linalg.inv(hessian.double() + 0.5 * hessian.diagonal().mean() * torch.eye(70))
    rest, codes = weight.double(), torch.empty(30, 70)
    for k in hessian.diagonal().argsort(descending=True):
        scale, zero = packed.scales[:, k // 32], packed.zeros[:, k // 32]
        codes[:, k] = ((rest[:, k] / scale).round() + zero).clamp(0, 15)
        rest -= torch.outer(rest[:, k] - (codes[:, k] - zero) * scale, inverse[k] / inverse[k, k])
        inverse -= torch.outer(inverse[k], inverse[k] / inverse[k, k])
    assert (packed.codes[:, :70] == codes).float().mean() > 0.99  # A tie may round either way.


def calibrated(function):
    """Gives the harm of the two layers that `function` calls, in the order in which it calls them."""
    torch.manual_seed(0)
    module = WithHead(function)
    module.twin = copy.deepcopy(module.layer)
    module.twin.weight.neg_()
    logits = traced(module, 64).logits
    matrices = [node.weight for node in walk(logits) if isinstance(node, Linear)][:2]
    found = calibrate(logits, {matrix: [16] for matrix in matrices}, list(some_ids(8, 64).split(4)), silent)
    return [found[matrix][0].harm for matrix in matrices]


def test_layers_that_share_their_input_are_charged_their_own_harm():
    full, tenth = calibrated(lambda m, x, _: m.layer(x) + 0.1 * m.twin(x))
    assert tenth / full == pytest.approx(0.01, rel=0.1)


def test_a_layer_without_gradients_is_still_rounded():
    used, unused = calibrated(lambda m, x, _: m.layer(x) + 0 * m.twin(x.sin()).sin())
    assert unused == 0 < used


def test_rows_are_grouped_by_position_in_any_layout():
    logits = traced(WithHead(lambda m, x, _: m.layer(x.transpose(0, 1).cumsum(0)).transpose(0, 1)), 64).logits
    time_first, batch_first = (node.x for node in walk(logits) if isinstance(node, Linear))
    assert position_groups(batch_first, torch.Size([2, 5, 16]), 5).tolist() == [0, 1, 2, 2, 3, 0, 1, 2, 2, 3]
    assert position_groups(time_first, torch.Size([5, 2, 16]), 5).tolist() == [0, 0, 1, 1, 2, 2, 2, 2, 3, 3]


def test_progress_counts_the_phases_of_the_whole_export(tmp_path):
    stages = []
    export(STYLES["Stack"](), tmp_path / "model.onnx", precision="int4", progress=stages.append)
    assert [phase for phase, _ in groupby(stage[:5] for stage in stages)] == [f"[{n}/5]" for n in range(1, 6)]


def test_a_file_with_no_limit_on_kl_opens(tmp_path):
    export(STYLES["Stack"](), tmp_path / "model.onnx", max_kl=float("inf"))
    assert kvport.load(tmp_path / "model.onnx").info.max_kl > 10


def test_unusable_options_are_refused_before_loading(tmp_path):
    (empty := tmp_path / "empty.txt").touch()
    with pytest.raises(kvport.KvportError, match="holds fewer than two tokens"):
        export(tmp_path / "absent.pt", tmp_path / "model.onnx", precision="int4", calibration_text=empty)
    with pytest.raises(kvport.KvportError, match="cannot be split: No closing quotation"):
        export(tmp_path / "absent.py", tmp_path / "model.onnx", script_args="--name 'a")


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
