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
from kvport_exporter.ir.layers import Activation, Experts, Linear
from kvport_exporter.ir.ops import Constant, InputIds, Take
from kvport_exporter.ir.packed import Packed
from kvport_exporter.ir.sizes import BATCH, LENGTH
from kvport_exporter.ir.stateful import Argument
from kvport_exporter.onnx.fitting import with_fitted_weights
from kvport_exporter.onnx.limits import CUDA
from kvport_exporter.passes.quantize.rounding import to_nearest
from parity import assert_close, in_pieces, logits_of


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


@pytest.mark.parametrize(
    ("bits", "block", "widths", "fitted_block"),
    [
        (8, 256, (256, 512), 128),
        (4, 64, (128, 256), 64),
        (4, 64, (128, 192), 32),  # Three blocks of 64 would share a byte of zero points with the next expert.
        (8, 64, (128, 192), 64),
        (8, 32, (64, 96), None),
        (4, 16, (64, 64), None),
    ],
)
def test_packed_experts_get_blocks_that_cuda_takes_or_are_dequantized(bits, block, widths, fitted_block):
    torch.manual_seed(0)
    first, second = (
        Constant(to_nearest(torch.randn(2 * out, into), bits, block)) for into, out in (widths, widths[::-1])
    )
    inputs = Argument("x", (3, widths[0]), torch.float32), Argument("k", (3, 1), torch.int64)
    experts = Experts(*inputs, Argument("shares", (3, 1), torch.float32), first, None, second, None, Activation("relu"))
    fitted = with_fitted_weights(experts, CUDA)
    for before, after in ((first.value, fitted.first.value), (second.value, fitted.second.value)):
        assert (after.block if isinstance(after, Packed) else None) == fitted_block
        assert torch.equal(after.dequantize() if fitted_block else after, before.dequantize())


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


def delta_rule(width):
    def mix(m, x, _):
        q, k, v = m.qkv(x).unflatten(-1, (3, 2, width)).permute(2, 0, 3, 1, 4)
        k, rate = functional.normalize(k, dim=-1), x[..., :2].sigmoid().mT
        memory, outputs = x.new_zeros(len(x), 2, width, width), []
        for t in range(x.size(1)):
            error = v[:, :, t, None] - k[:, :, t, None] @ memory
            memory = memory + rate[:, :, t, None, None] * k[:, :, t, :, None] * error
            outputs.append(q[:, :, t, None] @ memory)
        return m.layer(torch.cat(outputs, 2).transpose(1, 2).flatten(2))

    module = Around(mix)
    module.qkv, module.layer = nn.Linear(16, 6 * width), nn.Linear(2 * width, 20)
    return module


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "operator", "capability"), [(32, "LinearAttention", 0), (128, "LinearAttention", 80), (160, "Scan", 0)]
)
def test_linear_attention_takes_cudas_kernel_where_its_state_fits_shared_memory(width, operator, capability, tmp_path):
    module, path, ids = delta_rule(width), tmp_path / "model.onnx", some_ids(1, 12)
    export(module, path, tokenizer="none", context=16, device="cuda")
    manifest = kvport.load(path, device="cpu").info
    assert ({"LinearAttention", "Scan"} & set(manifest.operators), manifest.cuda_capability) == ({operator}, capability)
    assert_close(in_pieces(path, ids[0], [5, 1]), logits_of(module, ids)[0], 0.01)
