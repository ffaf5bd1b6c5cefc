"""Mixtures become one operator however they are spelt, and only if it does all that they do."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import kvport
from kvport.harness import Harness
from kvport_exporter import export
from kvport_exporter.api.dump import packed_arrays
from parity import assert_close, in_pieces, logits_of

pytestmark = pytest.mark.slow

WIDTH, HIDDEN, COUNT, K = 32, 48, 5, 2
IDS = np.random.default_rng(0).integers(40, size=(1, 30))
ACTIVATIONS = {
    "swiglu": lambda a, b: functional.silu(a) * b,
    "gate second": lambda a, b: a * b * b.sigmoid(),
    "clamped": lambda a, b: (b.clamp(-0.7, 0.7) + 1) * (a := a.clamp(max=0.7)) * (1.7 * a).sigmoid(),
    "relu": lambda a, _: a.relu(),
    "geglu": lambda a, b: functional.gelu(a) * b,
    "product clamped far out": lambda a, b: (functional.silu(a) * b).clamp(max=1e6),
}


class Expert(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.a, self.b, self.out = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.activation = ACTIVATIONS[activation]

    def forward(self, x):
        return self.out(self.activation(self.a(x), self.b(x)))


def gathered(experts, x, chosen, shares):
    out = torch.zeros_like(x)
    for number in reversed(range(COUNT)):
        tokens, ranks = torch.where(chosen == number)
        out.index_add_(0, tokens, experts[number](x[tokens]) * shares[tokens, ranks, None])
    return out


def by_rank(experts, x, chosen, shares):
    out = torch.zeros_like(x)
    for rank in range(K):
        for number, expert in enumerate(experts):
            mask = chosen[:, rank] == number
            out[mask] += shares[mask, rank, None] * expert(x[mask])
    return out * 2.5


def dense(experts, x, chosen, shares):
    gates = x.new_zeros(len(x), COUNT).scatter(1, chosen, shares)
    return (torch.stack([expert(x) for expert in experts], 1) * gates[..., None]).sum(1)


def masked(experts, x, chosen, shares):
    return sum(one(x) * ((chosen == number) * shares).sum(1, keepdim=True) for number, one in enumerate(experts))


def one_expert_counts_double(experts, x, chosen, shares):
    return gathered([*experts[:-1], lambda x: 2 * experts[-1](x)], x, chosen, shares)


def huge_outputs_dropped(experts, x, chosen, shares):
    return gathered([lambda x, one=one: (y := one(x)) * (y < 1e4) for one in experts], x, chosen, shares)


class Mixture(nn.Module):
    def __init__(self, mix=gathered, activation="swiglu", weigh=lambda scores: scores.softmax(-1)):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.router, self.head = nn.Embedding(40, WIDTH), nn.Linear(WIDTH, COUNT), nn.Linear(WIDTH, 40)
        self.experts, self.shared = nn.ModuleList(Expert(activation) for _ in range(COUNT)), Expert(activation)
        self.mix, self.weigh = mix, weigh

    def forward(self, ids):
        x = functional.rms_norm(self.embedding(ids), [WIDTH]).flatten(0, 1)
        scores, chosen = self.router(x).topk(K)
        mixed = self.mix(list(self.experts), x, chosen, self.weigh(scores))
        return self.head(mixed + self.shared(x)).unflatten(0, ids.shape)


FUSED = {
    **{mix.__name__: {"mix": mix} for mix in (gathered, by_rank, dense, masked)},
    **{name: {"activation": name} for name in ("gate second", "clamped", "relu")},
    "shares that do not sum to one": {"weigh": torch.sigmoid},
}
KEPT = {
    **{mix.__name__: {"mix": mix} for mix in (one_expert_counts_double, huge_outputs_dropped)},
    **{name: {"activation": name} for name in ("geglu", "product clamped far out")},
    "shares that may be negative": {"weigh": lambda scores: scores + 100},
}


@pytest.mark.parametrize("name", FUSED | KEPT)
def test_only_what_the_kernel_computes_is_fused(name, tmp_path):
    original = Mixture(**(FUSED | KEPT)[name])
    report = export(original, tmp_path / "model.onnx", context=32)
    assert report.fused.get("experts", 0) == (name in FUSED)
    assert ("MoE" in kvport.load(tmp_path / "model.onnx").info.operators) == (name in FUSED)
    assert_close(in_pieces(tmp_path / "model.onnx", IDS[0], [7, 1]), logits_of(original, IDS)[0])


@pytest.mark.parametrize(
    ("options", "error"),
    [({"precision": "int8"}, 0.02), ({"precision": "int4"}, 0.2), ({"precision": "int4", "target_kl": 2e-4}, 0.1)],
    ids=str,
)
def test_packed_experts_take_the_packed_kernel(options, error, tmp_path):
    original = Mixture()
    export(original, tmp_path / "model.onnx", context=32, **options)
    assert "QMoE" in kvport.load(tmp_path / "model.onnx").info.operators
    assert_close(in_pieces(tmp_path / "model.onnx", IDS[0], [7, 1]), logits_of(original, IDS)[0], error)
    codes = [array.shape for name, array in packed_arrays(tmp_path / "model.onnx").items() if name.endswith("codes")]
    assert {(COUNT * 2 * HIDDEN, WIDTH), (COUNT * WIDTH, HIDDEN)} <= set(codes)


@pytest.mark.parametrize(("precision", "error"), [("fp16", 0.01), ("fp32", 1e-4), ("int8", 0.02)])
def test_experts_are_fused_for_cuda(precision, error, tmp_path):
    """CUDA's QMoE does not take these widths, so packed experts go to MoE too."""
    original, path = Mixture(), tmp_path / "model.onnx"
    export(original, path, context=32, device="cuda", precision=precision)
    manifest = kvport.load(path).info
    assert ({"MoE", "QMoE", "NonZero"} & set(manifest.operators), manifest.cuda_capability) == ({"MoE"}, 80)
    assert_close(in_pieces(path, IDS[0], [7, 1]), logits_of(original, IDS)[0], error)


class Residual(Mixture):
    def forward(self, ids):
        x = functional.rms_norm(self.embedding(ids), [WIDTH])
        scores, chosen = self.router(tokens := x.flatten(0, 1)).topk(K)
        return self.head(x + self.mix(list(self.experts), tokens, chosen, self.weigh(scores)).view_as(x))


def test_the_last_experts_get_only_the_positions_whose_logits_are_wanted(tmp_path):
    original, path = Residual(), tmp_path / "model.onnx"
    export(original, path, context=32)
    nodes = onnx.load(path).graph.node
    makers = {name: node for node in nodes for name in node.output}
    (experts,) = (node for node in nodes if node.op_type == "MoE")
    assert makers[makers[experts.input[0]].input[0]].op_type == "Slice"
    cache = Harness(path).open_cache()
    assert_close(cache.extend([cache.add()], [IDS[0].tolist()], 2)[0], logits_of(original, IDS)[0, -2:])


class BeforeConvolution(Mixture):
    def forward(self, ids):
        x = self.embedding(ids)
        scores, chosen = self.router(flat := x.flatten(0, 1)).topk(K)
        mixed = gathered(self.experts, flat, chosen, scores.softmax(-1)).view_as(x)
        return self.head(functional.conv1d(functional.pad(mixed.mT, (2, 0)), torch.ones(WIDTH, 1, 3), groups=WIDTH).mT)


def test_experts_before_a_last_convolution_are_fused(tmp_path):
    original = BeforeConvolution()
    report = export(original, tmp_path / "model.onnx", context=32)
    assert (report.cache, report.fused["experts"]) == ("state", 1)
    assert_close(in_pieces(tmp_path / "model.onnx", IDS[0], [7, 1]), logits_of(original, IDS)[0])
