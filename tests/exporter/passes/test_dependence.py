"""What gets a cache, and of which kind, decided on graphs alone. Each rare step here acts on no usual sample."""

import math
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from graphs import WIDTH, Around, assert_computes, nodes_of, some_ids, traced
from kvport_exporter.errors import LooksAhead, Unsupported
from kvport_exporter.ir.analysis.length import ReadsLength, invariant_until
from kvport_exporter.ir.analysis.masks import masks_outweigh_scores
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.simplify import simplify
from kvport_exporter.ir.stateful import (
    AppendToCache,
    Attention,
    CausalConv,
    LinearAttention,
    PrependWindow,
    RunningSum,
    Scan,
)
from kvport_exporter.passes.cache.kv_cache import add_kv_cache, lay_out_states, weak_masks
from kvport_exporter.passes.cache.mixing import flow_of
from kvport_exporter.passes.cache.states import NoStateFound, add_states
from kvport_exporter.passes.fuse.attention import fuse_attention
from kvport_exporter.passes.fuse.norms import fuse_norms

MIXERS = runpy.run_path(str(Path(__file__).parents[2] / "user_models" / "mixers.py"))
FAR, CONTEXT = 1100, 1400
KINDS = (Attention, CausalConv, LinearAttention, PrependWindow, AppendToCache, RunningSum, Scan)


def cached(module, context=CONTEXT):
    trace = traced(module, context)
    try:
        graph, run_again = add_states(trace.logits, trace, rerun=False)
    except NoStateFound:
        graph, run_again = add_states(trace.logits, trace, rerun=True)
    graph, positions = add_kv_cache(graph, context)
    return lay_out_states(fuse_attention(graph, positions, context)[0], positions.shape[0]), bool(run_again)


def outcome(module, context=CONTEXT, length=40):
    """The operators that hold the state. The graph must also give the module's values."""
    graph, run_again = cached(module, context)
    assert_computes(graph, module, some_ids(2, length))
    return "again" if run_again else " ".join(sorted({type(x).__name__ for x in walk(graph) if isinstance(x, KINDS)}))


def on_pairs(weights):
    """Attention whose weights are a function of the products, the queries' and keys' positions, and the ids."""

    def function(m, x, ids):
        (q, k, v), steps = m.qkv(x).chunk(3, -1), torch.arange(x.shape[1])
        return weights(q @ k.mT / 4, steps[:, None], steps, ids) @ v

    return Around(function)


def softmax(scores, allowed, fill=-math.inf):
    return scores.masked_fill(~allowed, fill).softmax(-1)


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


# The length is a shape, never a value.


@cases(
    {
        "last queries see all": on_pairs(lambda s, i, j, _: softmax(s, (j <= i) & ((i - j < 20) | (i >= len(j) - 9)))),
        "scale": on_pairs(lambda s, i, j, _: softmax(s * math.log(len(j) + 1), j <= i)),
        "mean of a table": Around(lambda m, x, _: x + (torch.arange(x.shape[1]) > FAR).float().mean()),
        "positions from the end": Around(lambda m, x, _: x + torch.arange(x.shape[1]).flip(0)[:, None] // FAR),
        "capacity": Around(lambda m, x, _: x * ((x > 0).cumsum(1) <= x.shape[1] // 2 + 30)),
        "a shift that a sigmoid sees": on_pairs(lambda s, i, j, _: (s + j - len(j)).sigmoid() * (j <= i)),
    }
)
def test_a_model_that_reads_the_length_gets_no_cache(case):
    with pytest.raises(ReadsLength):
        cached(case)


@pytest.mark.parametrize("context", [CONTEXT, 100_000])
def test_a_length_that_only_shifts_the_scores_cancels(context):
    assert outcome(on_pairs(lambda s, i, j, _: softmax(s + (j - len(j)) / 4096, j <= i, -1e9)), context) == "Attention"


def test_a_choice_by_the_length_ends_the_context_where_it_changes():
    module = Around(lambda m, x, _: x * torch.where(torch.arange(x.shape[1]).max() + 1 > FAR, m.gain, 1))
    trace = traced(module, CONTEXT)
    assert invariant_until(trace.logits, CONTEXT)[0] == FAR
    assert_computes(
        add_kv_cache(add_states(trace.logits, replace(trace, context=FAR), False)[0], FAR)[0], module, some_ids(1, FAR)
    )
    with pytest.raises(ReadsLength):
        cached(module)


# Later keys are hidden by a table of positions alone.


def marked(ids):
    return (ids == 13).float()


@cases(
    {
        "late queries": lambda s, i, j, _: softmax(s, (j <= i) | (i >= FAR)),
        "far keys": lambda s, i, j, _: softmax(s, (j <= i) | (j - i >= FAR)),
        "one pair": lambda s, i, j, _: softmax(s, (j <= i) | ((i == 777) & (j == 779))),
        "marked spans": lambda s, i, j, ids: (s - 1e9 * (j > i) * (1 - marked(ids)[..., None])).softmax(-1),
        "a mask that is undone": lambda s, i, j, ids: (s - 1e4 * (j > i) + 1e4 * marked(ids)[:, None]).softmax(-1),
        "ids past a vocabulary": lambda s, i, j, ids: softmax(s, (j <= i) | (ids - 32000).relu().bool()[:, None]),
        "a weak mask": lambda s, i, j, _: softmax(s, j <= i, -60),
        "a row that ids may empty": lambda s, i, j, ids: softmax(s, (j <= i) & (ids != 13)[:, None], -1e9),
        "masked after the softmax": lambda s, i, j, _: s.softmax(-1) * (j <= i),
        "a maximum of all keys": lambda s, i, j, _: (s - s.amax(-1, keepdim=True)).exp() * (j <= i),
    }
)
def test_attention_that_may_look_ahead_gets_no_cache(case):
    with pytest.raises(LooksAhead):
        cached(on_pairs(case))


def top_scores(s, i, j, _):
    s = s.masked_fill(j > i, -math.inf)
    return softmax(s, s >= s.topk(3).values[..., -1:])


def with_padding_mask(s, i, j, ids):
    return softmax(s, (j <= i) & torch.ones_like(ids).bool()[torch.arange(len(ids))[:, None, None], j], -1e9)


def epsilon_after_the_maximum(s, i, j, _):
    s = s.masked_fill(j > i, -math.inf)
    powers = (s - s.amax(-1, keepdim=True)).exp()
    return powers / (powers.sum(-1, keepdim=True) + 1e-9)


def documents(s, i, j, ids):
    document = (ids == 13).cumsum(1)
    return softmax(s, (j <= i) & (document[:, None] == document[..., None]), -1e9)


@cases(
    {
        "added -1e4": (lambda s, i, j, _: (s + (j > i) * -1e4).softmax(-1), "Attention"),
        "a padding mask of ones": (with_padding_mask, "Attention"),
        "ids hide more": (lambda s, i, j, ids: softmax(s, (j <= i) & (ids != 13)[:, None] | (i == j)), "AppendToCache"),
        "documents": (documents, "AppendToCache RunningSum"),
        "maximum first": (lambda s, i, j, _: softmax(s - s.amax(-1, keepdim=True), j <= i), "AppendToCache"),
        "sigmoid": (lambda s, i, j, _: s.masked_fill(j > i, -1e9).sigmoid(), "AppendToCache"),
        "squared relu": (lambda s, i, j, _: s.tril().relu() ** 2, "AppendToCache"),
        "top scores": (top_scores, "AppendToCache"),
        "epsilon": (lambda s, i, j, _: (w := s.exp() * (j <= i)) / (w.sum(-1, keepdim=True) + 1e-9), "AppendToCache"),
        "epsilon after the maximum": (epsilon_after_the_maximum, "AppendToCache"),
        "a cap too high to measure": (lambda s, i, j, _: softmax((s / 2000).tanh() * 2000, j <= i), "AppendToCache"),
    }
)
def test_attention_that_hides_later_keys(case):
    assert outcome(on_pairs(case[0]), 5000) == case[1]


def test_scores_that_a_view_moves_to_other_positions_get_no_cache():
    def weights(s, i, j, _):
        moved = torch.stack([s, -s], -1).reshape(len(s), 2, len(j), len(j))
        return softmax(s + (moved.sum(1) - 50).relu(), j <= i)

    with pytest.raises(Unsupported):
        cached(on_pairs(weights))


@cases(
    {
        "filled": (lambda s, i, j, _: softmax(s, j <= i, -1e4), [1e4]),
        "added": (lambda s, i, j, _: (s + (j > i) * -1e4).softmax(-1), [1e4]),
        "subtracted": (lambda s, i, j, _: (s * (j <= i) - 5e4 * (j > i)).softmax(-1), [5e4]),
        "strong": (lambda s, i, j, _: softmax(s, j <= i, -1e9), []),
        "infinite, with a steep bias": (lambda s, i, j, _: softmax(s - 10 * (i - j), j <= i), []),
    }
)
def test_a_mask_that_a_large_score_could_overcome_is_named(case):
    graph, _ = add_kv_cache(traced(on_pairs(case[0]), CONTEXT).logits, CONTEXT)
    assert list(weak_masks(graph).values()) == case[1]


def folded(unfold):
    """Two heads of queries in one axis, whose scores are unfolded again, and also enter a rare step by `unfold`."""

    def function(m, x, ids):
        (q, k, v), (batch, length), steps = m.qkv(x).chunk(3, -1), ids.shape, torch.arange(x.shape[1])
        scores = torch.stack([q, -q], 1).flatten(1, 2) @ k.mT / 4
        scores = scores.view(batch, 2, length, length) + (unfold(scores, batch, length) - 50).relu()
        return (softmax(scores, steps <= steps[:, None]) @ v[:, None]).sum(1)

    return Around(function)


def test_folded_scores_get_a_cache_only_if_they_are_unfolded_as_they_were_folded():
    assert outcome(folded(lambda s, b, t: s.view(b, 2, t, t))) == "AppendToCache"
    with pytest.raises(Unsupported):
        cached(folded(lambda s, b, t: s.view(b, t, 2, t).transpose(1, 2)))


@pytest.mark.parametrize("share", [lambda by_token: by_token, lambda _: 0], ids=["added up", "unfolded"])
def test_tokens_that_are_folded_in_two_ways_do_not_line_up(share):
    def function(m, x, ids):
        by_text, by_token = (torch.stack([x, -x], axis).flatten(1, 2) for axis in (1, 2))
        return (share(by_token) + (by_text - 50).relu()).unflatten(1, (-1, 2)).sum(2)

    with pytest.raises(Unsupported):
        cached(Around(function))


@pytest.mark.parametrize(
    ("gain", "prepare", "weigh", "is_proven"),
    [
        (17, lambda x: functional.layer_norm(x, [WIDTH]), lambda s: s.softmax(-1), True),
        (18, lambda x: functional.layer_norm(x, [WIDTH]), lambda s: s.softmax(-1), False),
        (1, lambda x: functional.layer_norm(x, [WIDTH]).exp(), lambda s: s.softmax(-1), False),
        (
            1,
            lambda x: functional.layer_norm(x, [WIDTH]) * torch.arange(x.shape[1])[:, None],
            torch.nn.Softmax(-1),
            False,
        ),
        (1, lambda x: functional.layer_norm(x, [WIDTH]), torch.sigmoid, False),
    ],
)
def test_the_weights_may_prove_that_no_score_overcomes_a_mask(gain, prepare, weigh, is_proven):
    """Queries and keys of length 4 · gain give scores that differ by up to 32 · gain², which is 1e4 at 17.7."""

    def function(m, x, ids):
        q, steps = m.layer(prepare(x)), torch.arange(x.shape[1])
        return weigh(q @ q.mT + (steps > steps[:, None]) * -1e4) @ x

    module = Around(function)
    module.layer.weight.copy_(torch.eye(WIDTH) * gain)
    module.layer.bias.zero_()
    graph, positions = add_kv_cache(simplify(fuse_norms(traced(module, CONTEXT).logits)), CONTEXT)
    assert masks_outweigh_scores(graph, positions, CONTEXT) == is_proven


def test_an_operator_that_no_analysis_knows_is_taken_to_mix_positions():
    class Unknown(Node):
        x: Node

        def infer(self):
            return self.x.shape, self.x.dtype

    graph = Unknown(traced(Around(lambda m, x, _: x)).logits)
    assert graph in flow_of(graph).inside


def test_integer_keys_stay_exact():
    def weights(s, i, j, ids):
        hashes = ids + (1 << 40)
        return softmax(s, (j <= i) & (hashes[:, None] == hashes[..., None]))

    assert outcome(on_pairs(weights)) == "AppendToCache"


def test_attention_in_blocks_is_fused_in_a_context_too_long_to_compute_its_mask():
    assert outcome(on_pairs(lambda s, i, j, _: softmax(s, (j <= i) & (i // 512 == j // 512))), 200_000) == "Attention"


def test_a_slight_bias_far_away_is_kept():
    graph, _ = cached(on_pairs(lambda s, i, j, _: softmax(s + 0.01 * (i - j > 90_000), j <= i)), 100_000)
    assert nodes_of(graph, Attention)[0].bias


def test_a_query_that_sees_no_key_keeps_its_zeros():
    def function(m, x, _):
        steps = torch.arange(x.shape[1])
        allowed = (steps <= steps[:, None]) & (steps[:, None] != FAR)
        return functional.scaled_dot_product_attention(*m.qkv(x).chunk(3, -1), allowed)

    assert outcome(Around(function), length=FAR + 2) == "AppendToCache"


# Other mixing is causal element by element.


def earlier(x, count):
    return functional.pad(x, (0, 0, count, 0))[:, : x.shape[1]]


def steps_of(x):
    return torch.arange(x.shape[1])


def block_summaries(m, x, _):
    blocks = functional.pad(x, (0, 0, 8, -x.shape[1] % 8)).unflatten(1, (-1, 8)).amax(2).relu()
    return blocks[:, steps_of(x) // 8]


def capped_expert(m, x, _):
    flat = x.flatten(0, 1)
    (tokens,) = torch.where(flat[:, 0] > 0)
    kept = m.layer(flat[tokens]) * (torch.arange(tokens.shape[0]) < 500)[:, None]
    return torch.zeros_like(flat).index_add(0, tokens, kept).view_as(x)


@cases(
    {
        "next token if large": lambda m, x, _: torch.where(m.layer(x) > 50, x.roll(-1, 1), x),
        "wraps around if large": lambda m, x, _: torch.where(m.layer(x) > 50, x.roll(1, 1), x),
        "late shift": lambda m, x, _: x[:, (steps_of(x) + (steps_of(x) == 200)).clamp(max=x.shape[1] - 1)],
        "index from the ids": lambda m, x, ids: x.gather(1, (steps_of(x) + (ids == 13))[..., None].expand_as(x)),
        "soft gate on the mean": lambda m, x, _: x * (x.mean(1, keepdim=True) + 40).sigmoid(),
        "first token times the length": lambda m, x, _: x + x[:, :1] * x.shape[1],
        "a view that mixes": lambda m, x, _: torch.where(m.layer(x) > 50, x.reshape(len(x), WIDTH, -1).mT, x),
        "a view that mixes, beside the first token": lambda m, x, _: (
            (x.reshape(len(x), WIDTH, -1).mT - 50).relu() + x[:, :1]
        ),
        "a cap on routed tokens": capped_expert,
    }
)
def test_mixing_that_may_look_ahead_gets_no_cache(case):
    with pytest.raises(Unsupported):
        cached(Around(case))


def test_a_window_reaches_as_far_as_a_rare_step_does():
    graph, _ = cached(Around(lambda m, x, _: earlier(x * earlier(x, 1), 1) + earlier(x, 300).sub(50).relu()))
    assert max(node.count for node in nodes_of(graph, PrependWindow)) == 300


def test_a_convolution_in_a_context_of_a_million():
    module = MIXERS["LanguageModel"](MIXERS["TrimmedConvolution"]()).requires_grad_(False)
    assert outcome(module, 1_000_000) == "CausalConv"


def two_indices(m, x, _):
    return x.permute(1, 2, 0)[steps_of(x)[:, None] // 2, torch.arange(WIDTH)].permute(2, 0, 1)


def skewed(m, x, _):
    q, k, v = m.qkv(x).chunk(3, -1)
    waves = (steps_of(x).flip(0)[:, None] * m.gain).sin()
    by_key = functional.pad(q @ waves.T, (1, 0)).reshape(len(x), -1, x.shape[1])[:, 1:]
    return softmax(q @ k.mT + by_key, steps_of(x) <= steps_of(x)[:, None]) @ v


def direct_long_convolution(m, x, _):
    kernel = (-m.gain[:, None, None] * steps_of(x)).exp().cos()
    return functional.conv1d(functional.pad(x.mT, (x.shape[1] - 1, 0)), kernel.flip(-1), groups=WIDTH).mT


@cases(
    {
        "block summaries": (block_summaries, 20_000, "again"),
        "two indices": (two_indices, 2000, "again"),
        "skewed": (skewed, 48, "again"),
        "long convolution": (direct_long_convolution, 48, "AppendToCache"),
    }
)
def test_other_causal_mixing(case):
    assert outcome(Around(case[0]), case[1]) == case[2]


# A kernel replaces only operators of its own algebra.


def decayed(between):
    def function(m, x, _):
        (q, k, v), total = m.qkv(x).chunk(3, -1), (-0.008 * m.layer(x)[..., :1].sigmoid()).cumsum(1)
        return (q @ k.mT * between(total - total.mT)).tril() @ v / 64

    return Around(function)


def far_difference(m, x, _):
    q, k, v = m.qkv(x).chunk(3, -1)
    total = (k * v).cumsum(1)
    return q * (total - earlier(total, 400)) / 64


@cases(
    {
        "decay": (decayed(torch.exp), True),
        "clamped where it is masked": (decayed(lambda x: x.clamp(max=0).exp()), True),
        "steady decay": (on_pairs(lambda s, i, j, _: (s * 0.99 ** (i - j).abs()).tril()), True),
        "floor": (decayed(lambda x: x.clamp(-6, 0).exp()), False),
        "smooth floor": (decayed(lambda x: x.exp() + 1e-9), False),
        "soft span": (on_pairs(lambda s, i, j, _: (s * ((FAR - (i - j)) / 32).sigmoid()).tril() / 64), False),
        "hard span": (on_pairs(lambda s, i, j, _: s.tril().triu(-FAR) / 64), False),
        "one late query": (on_pairs(lambda s, i, j, _: (s * (i != FAR)).tril() / 64), False),
        "tiny square": (on_pairs(lambda s, i, j, _: (s + 1e-12 * s * s).tril() / 64), False),
        "far difference": (Around(far_difference), False),
    }
)
def test_linear_attention(case):
    assert ("LinearAttention" in outcome(case[0], length=FAR + 60)) == case[1]


@pytest.mark.parametrize(
    ("decay", "kind"), [(torch.sigmoid, "LinearAttention"), (lambda x: 1 - functional.softplus(x) / 20, "Scan")]
)
def test_a_decay_that_may_be_negative_keeps_its_loop(decay, kind):
    def function(m, x, _):
        (q, k, v), state, outputs = m.qkv(x).chunk(3, -1), x.new_zeros(len(x), WIDTH, WIDTH), []
        gate = decay(m.layer(x)[..., :1])
        for t in range(x.shape[1]):
            state = gate[:, t, None] * state + k[:, t, :, None] * v[:, t, None]
            outputs.append((q[:, t, None] @ state)[:, 0])
        return torch.stack(outputs, 1) / 16

    assert outcome(Around(function), 40) == kind


def test_a_soft_limit_that_only_huge_products_reach_is_kept():
    def weights(s, i, j, _):
        return s / (1 + (s / 2000) * (s / 2000)) * (j <= i)

    assert outcome(on_pairs(weights)) == "AppendToCache"


def test_float64_inputs_are_kept_in_float64():
    graph, _ = cached(Around(lambda m, x, _: x.double()[:, steps_of(x) // 2].float()))
    assert [node.dtype for node in nodes_of(graph, AppendToCache)] == [torch.float64]


RECOGNISED = {
    "CausalConv": "TrimmedConvolution MaskedKernel",
    "PrependWindow": "DilatedConvolution RepeatsTheFirst LearnedShift RolledShift RolledAndMasked Pooling "
    "PoolingLayers "
    "TransposedConvolution MedianOfStrides",
    "Scan": "RunningMaximum GateInLogarithms",
    "LinearAttention": "SolvedDeltaRule WideDeltaRule Retention SharedKeysInFloat64 NormalisedLinearAttention "
    "MeanOfPrefixes FadingPrefixes OverflowMended",
    "LinearAttention PrependWindow": "OwnValueApart ReadBeforeWriting",
    "LinearAttention PrependWindow Scan": "StabilisedGates",
    "RunningSum": "GatedByTheFirst SumUnderVmap",
    "AppendToCache": "ComplexKernel",
    "AppendToCache RunningSum": "DocumentMask",
    "again": "BlockedAttention DownAndUp LastMarked",
}


@pytest.mark.parametrize(
    ("name", "kind"), [(name, kind) for kind, names in RECOGNISED.items() for name in names.split()]
)
def test_mixers_in_a_context_longer_than_any_sample(name, kind):
    torch.manual_seed(0)
    assert outcome(MIXERS["LanguageModel"](MIXERS[name]()).eval().requires_grad_(False), 3000, 30) == kind
