"""Biases by position and sinks keep a cache that the fused kernel updates in place."""

import numpy as np
import pytest
import torch
from torch import nn

import kvport
from kvport_exporter import export
from parity import assert_close, in_pieces, logits_of

pytestmark = pytest.mark.slow

HEADS, CONTEXT = 4, 40
IDS = np.random.default_rng(0).integers(30, size=(1, CONTEXT))
SINKS = torch.tensor([-1.0, 0.0, 1.0, 2.0])[:, None, None]
TABLE = torch.randn(CONTEXT, HEADS, generator=torch.Generator().manual_seed(0))


def causal(scores, distance):
    return scores.masked_fill(distance < 0, -torch.inf)


def sink_in_the_sum(scores, distance):
    powers = causal(scores, distance).exp()
    return powers / (powers.sum(-1, keepdim=True) + SINKS.exp())


def sink_as_a_key(scores, distance):
    scores = causal(scores, distance).masked_fill(distance >= 9, -torch.inf)
    return torch.cat([scores, SINKS.expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]


FUSED = {
    "alibi": lambda s, d: causal(s - d * 2.0 ** -torch.arange(HEADS)[:, None, None], d).softmax(-1),
    "learned": lambda s, d: causal((s + TABLE[d.clamp(min=0)].permute(2, 0, 1)) / 3, d).softmax(-1),
    "strided": lambda s, d: causal(s, d).masked_fill(d % 3 != 0, -1e9).softmax(-1),
    "sink in the sum": sink_in_the_sum,
    "sink as a key, in a window": sink_as_a_key,
    "sink and bias": lambda s, d: sink_as_a_key(s - 0.1 * d, d),
}
KEPT = {
    "scale by distance": lambda s, d: causal(s / (1 + d.abs()), d).softmax(-1),
    "clamped far out": lambda s, d: causal((s - 0.1 * d).clamp(max=1e5), d).softmax(-1),
}


class Model(nn.Module):
    """Heads 0 and 2 share their keys and values, as do 1 and 3, so the kernel has them in another order."""

    def __init__(self, weigh):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.qkv, self.head = nn.Embedding(30, 32), nn.Linear(32, 64), nn.Linear(32, 30)
        self.weigh = weigh

    def forward(self, ids):
        q, k, v = self.qkv(self.embedding(ids)).unflatten(2, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
        positions = torch.arange(ids.shape[1])
        weights = self.weigh(q @ k.repeat(1, 2, 1, 1).mT * 0.5, positions[:, None] - positions)
        return self.head((weights @ v.repeat(1, 2, 1, 1)).transpose(1, 2).flatten(2))


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in FUSED | KEPT), ("sink and bias", {"standard_ops": True})], ids=str
)
def test_biases_and_sinks(name, options, tmp_path):
    original = Model((FUSED | KEPT)[name])
    report = export(original, tmp_path / "model.onnx", context=CONTEXT, **options)
    assert (report.cache, report.fused["attention"]) == ("kv", name in FUSED)
    operators = kvport.load(tmp_path / "model.onnx").info.operators
    assert ("GroupQueryAttention" in operators) == (name in FUSED and not options)
    assert_close(in_pieces(tmp_path / "model.onnx", IDS[0], [7, 1]), logits_of(original, IDS)[0])
