"""Files keep to what their provider's kernels take. These run on the CPU, and say nothing of a GPU's values."""

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import kvport
from graphs import Around, some_ids
from kvport_exporter import export
from kvport_exporter.ir.evaluate import on_tokens
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.ops import Constant, InputIds, Take
from kvport_exporter.ir.sizes import BATCH, LENGTH
from kvport_exporter.onnx.limits import CUDA, with_fitted_weights
from kvport_exporter.passes.quantize.rounding import to_nearest
from parity import assert_close, logits_of


@pytest.mark.parametrize(("bits", "block", "width"), [(4, 256, 512), (4, 256, 300), (8, 64, 100)])
def test_packed_weights_are_fitted_to_cuda_without_a_change(bits, block, width):
    torch.manual_seed(0)
    tied = Constant(to_nearest(torch.randn(21, width), bits, block))
    graph = Linear(Take(tied, 0, InputIds((BATCH, LENGTH))), tied, Constant(torch.randn(21)))
    fitted, ids = with_fitted_weights(graph, CUDA), some_ids(2, 5)
    packed = fitted.x.weight.value
    assert packed.shape[0] == 24
    assert packed.block == 128 if bits == 4 else packed.width == 128
    torch.testing.assert_close(on_tokens(fitted, ids).finish(), on_tokens(graph, ids).finish(), rtol=1e-5, atol=1e-4)


def with_heads(count, width, window=None):
    def attend(m, x, _):
        distance = torch.arange(x.size(1))[:, None] - torch.arange(x.size(1))
        heads = m.qkv(x).unflatten(-1, (3, count, width)).permute(2, 0, 3, 1, 4)
        visible = (distance >= 0) & (distance < (window or 10_000))
        return m.layer(functional.scaled_dot_product_attention(*heads, visible).transpose(1, 2).flatten(2))

    module = Around(attend)
    module.qkv, module.layer = nn.Linear(16, 3 * count * width), nn.Linear(count * width, 20)
    return module


def test_a_head_too_wide_for_cuda_keeps_standard_operators(tmp_path):
    module, path, ids = with_heads(1, 520), tmp_path / "model.onnx", some_ids(1, 12)
    export(module, path, tokenizer="none", context=16, device="cuda", precision="int8")
    assert "GroupQueryAttention" not in {node.op_type for node in onnx.load(path).graph.node}
    assert_close(kvport.load(path, device="cpu").logits(ids[0].tolist()), logits_of(module, ids)[0], 0.03)


def test_an_int8_cache_with_a_window_takes_heads_of_any_width(tmp_path):
    module, path, ids = with_heads(2, 24, window=8), tmp_path / "model.onnx", some_ids(1, 200)
    export(module, path, tokenizer="none", context=256, kv_cache="int8")
    assert_close(kvport.load(path).logits(ids[0].tolist()), logits_of(module, ids)[0], 0.03)
