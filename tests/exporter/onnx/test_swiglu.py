"""Joining a quantized MLP's gate and up projections."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import silu

import kvport
from graphs import WIDTH, WithHead, nodes_of, some_ids, traced
from kvport import kernels
from kvport_exporter import export
from kvport_exporter.ir.evaluate import on_tokens
from kvport_exporter.ir.graph import substitute
from kvport_exporter.ir.layers import Linear, SwiGLU
from kvport_exporter.ir.ops import Constant
from kvport_exporter.onnx.swiglu import with_swiglu
from kvport_exporter.passes.quantize.rounding import to_nearest
from parity import assert_close, logits_of

HIDDEN = 520


class Gated(WithHead):
    def __init__(self, hidden):
        super().__init__(lambda m, x, _: m.down(hidden(m, x)))
        self.gate, self.up = torch.nn.Linear(WIDTH, HIDDEN), torch.nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = torch.nn.Linear(HIDDEN, WIDTH)
        self.requires_grad_(False)


def usual(m, x):
    return silu(m.gate(x)) * m.up(x)


def packed(hidden, gate_bits=8, up_bits=8, **of_up):
    """Trace the model, and pack its two projections."""
    graph, found = traced(Gated(hidden)).logits, {}
    for layer in nodes_of(graph, Linear):
        if layer.shape[-1] == HIDDEN:
            matrix = to_nearest(layer.weight.value, gate_bits if layer.bias else up_bits, 16)
            found[layer.weight] = Constant(matrix if layer.bias else replace(matrix, **of_up))
    return substitute(graph, found)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("hidden", [usual, lambda m, x: m.gate(x) * silu(m.up(x))])
def test_the_joined_graph_computes_the_same(hidden, bits):
    before = packed(hidden, bits, bits)
    after, ids = with_swiglu(before), some_ids(2, 5)
    assert len(nodes_of(after, SwiGLU)) == 1
    torch.testing.assert_close(on_tokens(after, ids).finish(), on_tokens(before, ids).finish())


@pytest.mark.parametrize(
    ("hidden", "options"),
    [
        (usual, {"up_bits": 4}),
        (usual, {"exact_activations": True}),
        (lambda m, x: silu(m.gate(x)) * m.up(x + 1), {}),
        (lambda m, x: usual(m, x) + m.up(x), {}),
        (lambda m, x: usual(m, x) + m.up(x + 1), {}),
        (lambda m, x: silu(m.gate(x)) * m.gate(x), {}),
        (lambda m, x: m.gate(x).relu() * m.up(x), {}),
    ],
)
def test_what_is_left_alone(hidden, options):
    assert not nodes_of(with_swiglu(packed(hidden, **options)), SwiGLU)


@pytest.mark.parametrize("switch", ["on", "off"])
def test_an_int8_file_calls_the_kernel_and_runs_without(switch, tmp_path, monkeypatch):
    module, path, ids = Gated(usual), tmp_path / "model.onnx", some_ids(1, 20).numpy()
    export(module, path, tokenizer="none", context=32, precision="int8")
    monkeypatch.setenv(kernels.SWITCH, switch)
    model = kvport.load(path)
    assert "SwiGLU" in model.info.operators
    assert_close(model.logits(ids[0]), logits_of(module, ids)[0], 0.02)
