"""Each fusion fires on small graphs, keeps their numbers, and leaves alone what it cannot account for."""

import math

import pytest
import torch

from graphs import Around, assert_computes, nodes_of, some_ids, traced
from kvport_exporter.ir.layers import KeepLast, Linear, Norm
from kvport_exporter.ir.ops import Unary
from kvport_exporter.ir.simplify import simplify
from kvport_exporter.ir.stateful import AppendToCache, Attention, Weighting
from kvport_exporter.passes.cache.kv_cache import add_kv_cache
from kvport_exporter.passes.fuse.activations import fuse_activations
from kvport_exporter.passes.fuse.attention import fuse_attention, join_single_heads
from kvport_exporter.passes.fuse.last_positions import keep_last_positions
from kvport_exporter.passes.fuse.norms import fuse_norms

IDS = some_ids(2, 30)


def loud(function):
    module = Around(function)
    module.embed.weight[IDS[0, 0], 0] = 700
    return module


@pytest.mark.parametrize(
    ("function", "centred"),
    [
        (lambda m, x, _: m.gain * x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(), False),
        (lambda m, x, _: (x - x.mean(-1, keepdim=True)) / (x.var(-1, False, True) + 1e-5).sqrt() + m.gain, True),
        (lambda m, x, _: torch.nn.functional.normalize(x, dim=-1), False),
        (lambda m, x, _: (x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).clamp(-3.9, 3.9), False),
    ],
    ids=["rms", "layer", "unit length", "clamped"],
)
def test_norms(function, centred):
    module = loud(function)
    graph = fuse_norms(traced(module).logits)
    assert [norm.centred for norm in nodes_of(graph, Norm)] == [centred]
    assert_computes(graph, module, IDS)


def test_a_norm_with_a_threshold_inside_stays():
    graph = traced(Around(lambda m, x, _: x / x.pow(2).mean(-1, keepdim=True).sqrt().clamp(max=1e7))).logits
    assert not nodes_of(fuse_norms(graph), Norm)


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y - torch.nn.functional.softplus(y - 8, beta=10),
        lambda y: y + 1e-9 * y**3,
        lambda y: y / (1 + (y / 1e5) ** 2),
    ],
    ids=["soft clip", "cube", "fraction"],
)
def test_a_smooth_step_after_a_norm_stays_out_of_it(after):
    graph = fuse_norms(traced(Around(lambda m, x, _: after(torch.nn.functional.rms_norm(x, [16], eps=1e-6)))).logits)
    assert len(nodes_of(graph, Norm)) == 1 and not isinstance(graph, Norm)


@pytest.mark.parametrize(
    "spike", [lambda x: (-1e6 * (x - 7.3) ** 2).exp(), lambda x: 1e-12 / ((x - 7.3) ** 2 + 1e-12)], ids=["bell", "pole"]
)
def test_a_narrow_spike_stays_beside_its_activation(spike):
    graph = fuse_activations(traced(Around(lambda m, x, _: x * x.sigmoid() + spike(x))).logits)
    assert graph.kind == "add" and graph.a.kind == "silu"


def test_a_narrow_spike_inside_an_activation_is_kept():
    module = Around(lambda m, x, _: x * (x.sigmoid() + 1 / (1 + 1e14 * (x - 7.25) ** 2)))
    module.embed.weight[IDS[0, 0], 0] = 7.25
    assert_computes(fuse_activations(traced(module).logits), module, IDS)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: x / (1 + (-x).exp()), "silu"),
        (lambda x: (x * x.sigmoid()).clamp(max=300), "silu"),
        (lambda x: x / 2 * (1 + (x / math.sqrt(2)).erf()), "gelu"),
        (lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()), "gelu_tanh"),
    ],
    ids=["silu", "clamped", "gelu", "tanh"],
)
def test_activations(function, kind):
    module = loud(lambda m, x, _: function(x))
    graph = fuse_activations(traced(module).logits)
    assert [node.kind for node in nodes_of(graph, Unary)] == [kind]
    assert_computes(graph, module, IDS)


def attention(change=lambda scores, queries, keys: scores, turn=lambda x, steps: x):
    def function(m, x, _):
        q, k, v = m.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        steps = torch.arange(x.shape[1])
        scores = change(turn(q, steps) @ turn(k, steps).mT / 4, steps[:, None], steps)
        return (scores.masked_fill(steps > steps[:, None], -math.inf).softmax(-1) @ v).transpose(1, 2).flatten(2)

    return Around(function)


def rotated(x, steps):
    angles = steps[:, None] * torch.tensor([1.0, 0.3, 0.1, 0.03])
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1).flatten(-2)


def cached_and_fused(module, context=400):
    return fuse_attention(*add_kv_cache(traced(module, context).logits, context), context)


def test_the_cache_remembers_keys_and_values_and_builds_no_square():
    module = attention()
    graph, _ = add_kv_cache(traced(module).logits, 100_000)
    assert [node.role for node in nodes_of(graph, AppendToCache)] == ["key", "value"]
    assert_computes(graph, module, IDS)


@pytest.mark.parametrize(
    ("module", "weighting", "rotates"),
    [
        (attention(), Weighting(0.25), False),
        (attention(turn=rotated), Weighting(0.25), True),
        (attention(lambda s, q, k: (s / 2).tanh() * 2), Weighting(0.25, softcap=2), False),
        (attention(lambda s, q, k: s.masked_fill(q - k >= 9, -math.inf)), Weighting(0.25, window=9), False),
    ],
    ids=["plain", "rotary", "cap", "window"],
)
def test_attention(module, weighting, rotates):
    graph, declined = cached_and_fused(module)
    (fused,) = nodes_of(graph, Attention)
    assert (declined, len(fused.projections), bool(fused.rotary)) == ([], 1, rotates)
    assert (fused.weighting.scale, fused.weighting.softcap or 0) == pytest.approx(
        (weighting.scale, weighting.softcap or 0)
    )
    assert fused.weighting.window == weighting.window
    assert_computes(graph, module, IDS)


@pytest.mark.parametrize(
    "change",
    [lambda s, q, k: s.clamp(max=5000), lambda s, q, k: s * torch.where((q == 2345) & (k == 17), 2, 1)],
    ids=["a far clamp", "one pair of positions"],
)
def test_attention_with_a_rare_step_stays(change):
    graph, declined = cached_and_fused(attention(change), context=3000)
    assert declined and not nodes_of(graph, Attention)


def test_rotation_is_checked_at_every_position():
    module = attention(turn=lambda x, steps: rotated(x, steps) + x.flip(-1) * (steps == 301)[:, None])
    graph, _ = cached_and_fused(module)
    assert_computes(graph, module, some_ids(1, 310))


def test_single_heads_are_joined():
    def function(m, x, _):
        parts = m.qkv(x).split(8, -1)
        heads = [torch.nn.functional.scaled_dot_product_attention(*parts[head::2], is_causal=True) for head in range(2)]
        return torch.cat(heads, -1)

    module = Around(function)
    graph = join_single_heads(simplify(cached_and_fused(module)[0]))
    assert [node.heads for node in nodes_of(graph, Attention)] == [2]
    assert_computes(graph, module, IDS)


def test_joined_heads_keep_their_own_biases():
    def function(m, x, _):
        parts, steps = m.qkv(x).split(8, -1), torch.arange(x.shape[1])
        distance = steps[:, None] - steps
        biases = [(-slope * (distance - 20).relu()).masked_fill(distance < 0, -math.inf) for slope in (0.5, 0.001)]
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat([attend(*parts[head::2], bias) for head, bias in enumerate(biases)], -1)

    module = Around(function)
    graph = join_single_heads(simplify(cached_and_fused(module)[0]))
    assert [node.heads for node in nodes_of(graph, Attention)] == [2]
    assert_computes(graph, module, IDS)


def test_the_head_sees_the_last_positions_only():
    module = Around(lambda m, x, _: m.qkv(m.layer(x.cumsum(1)).relu()))
    graph = keep_last_positions(traced(module).logits)
    assert isinstance(nodes_of(graph, Linear)[0].x, KeepLast)
    assert_computes(graph, module, IDS)
