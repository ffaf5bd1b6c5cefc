"""A branch on the ids is a check, a proven shortcut, or in the graph with both its sides."""

import inspect
import numbers

import pytest
import torch
from torch.nn import functional as F

from graphs import Around, assert_computes, some_ids, traced
from kvport_exporter.errors import Unsupported

NUMBERS = (int, float)


def checks(m, x, ids):
    assert ids.min() >= 0 and (ids < 20).all()
    if not x.isfinite().all():
        raise ValueError(f"the largest is {x.max().item():.2f}")
    m.seen = x.mean().item(), x.detach().numpy()
    return x


def skips_by_mask(m, x, ids):
    x, chosen = x.clone(), ids == 7
    if chosen.any():
        x[chosen] = m.layer(x[chosen])
    return x


def skips_by_count(m, x, ids):
    flat, taken = x.flatten(0, 1), (x[..., 0].flatten() > 1).nonzero()[:, 0]
    return x if len(taken) == 0 else flat.index_add(0, taken, m.layer(flat[taken])).view_as(x)


def halts_early(m, x, ids):
    total, halted = torch.zeros_like(x), torch.zeros_like(ids, dtype=torch.bool)
    for _ in range(3):
        x = m.layer(x)
        total = total + x * (~halted)[..., None]
        halted = halted | (x[..., 0] > 0)
        if halted.all():
            break
    return total


def clamps_if_needed(m, x, ids):
    return x.clamp(-2, 2) if x.abs().max() > 2 else x


def clamps_further(m, x, ids):
    return x.clamp(-1, 1) if x.abs().max() > 2 else x


def uses_another_mask(m, x, ids):
    return torch.where((ids >= 7)[..., None], m.layer(x), x) if (ids == 7).any() else x


def looks_at_the_first(m, x, ids):
    return x * 2 if ids[0, 0] == 7 else x


def counts(m, x, ids):
    return m.layer(x) if (ids == 7).sum().item() > 2 else x


def needs_two_tokens(m, x, ids):
    return x * 2 if ids[0, 0] == 7 and ids[0, 1] == 9 else x


def skips_experts(listed):
    def function(m, x, ids):
        flat = x.flatten(0, 1)
        out, chosen = torch.zeros_like(flat), m.layer(flat)[:, :8].topk(2).indices
        for expert in listed(chosen):
            rows, _ = torch.where(chosen == expert)
            out.index_add_(0, rows, m.layer(flat[rows]) * m.gain[expert])
        return out.view_as(x)

    return function


def skips_sorted_experts(m, x, ids):
    flat = x.flatten(0, 1)
    chosen, start, outputs = m.layer(flat)[:, :8].argmax(-1), 0, []
    order = chosen.argsort()
    for expert, count in enumerate(chosen.bincount().tolist()):
        if count > 0:
            outputs.append(m.layer(flat[order][start : start + count]) * m.gain[expert])
        start += count
    return torch.cat(outputs)[order.argsort()].view_as(x)


def mends_nan(m, x, ids):
    x = (x + 1).log()
    return x.nan_to_num() if x.isnan().any() else x


def never_meets_nan(m, x, ids):
    for _ in range(9):
        x = F.scaled_dot_product_attention(*m.qkv(F.layer_norm(x, [16])).chunk(3, -1), is_causal=True)
        x = x if x.isfinite().all() else torch.zeros_like(x)
    return x


def guards_a_division(m, x, ids):
    kept = (ids != 7)[..., None].float()
    return x + (x * kept).sum(1, keepdim=True) / kept.sum(1, keepdim=True) if kept.sum() > 0 else x


def guards_a_logarithm(m, x, ids):
    return x + (ids != 7)[..., None] * (x - m.embed.weight[7]).abs().sum(1, True).log() if (ids != 7).any() else x


def exits_early(m, x, ids):
    return m.layer(x) if (x[..., :2].argmax(-1) == 0).any() else x


def meets_nan(m, x, ids):
    return x if (x + 2).log().isnan().any() else m.layer(x)


def reads_both_first(m, x, ids):
    return x * 2 if all([bool(ids[0, 0] == 7), bool(ids[0, 1] == 9)]) else x


def one_of_many_is_no_shortcut(m, x, ids):
    for token in range(8, 15):
        x = torch.where((ids == token + (token == 11))[..., None], x * 2, x) if (ids == token).any() else x
    return x


TEXTS = [some_ids(1, 30), *(torch.full((1, 4), token) for token in range(0, 20, 1)), torch.tensor([[7, 9, 3]])]


SHORTCUTS = [
    *(checks, skips_by_mask, skips_by_count, halts_early, clamps_if_needed),
    *(skips_sorted_experts, mends_nan, never_meets_nan),
    skips_experts(lambda chosen: chosen.unique().tolist()),
    skips_experts(lambda chosen: (F.one_hot(chosen, 8).sum((0, 1)) > 0).nonzero()[:, 0]),
    skips_experts(lambda chosen: [expert for expert in range(8) if (chosen == expert).any()]),
]
FORKS = [
    *(clamps_further, uses_another_mask, looks_at_the_first, counts, needs_two_tokens, guards_a_division),
    *(guards_a_logarithm, exits_early, meets_nan, reads_both_first, one_of_many_is_no_shortcut),
]


@pytest.mark.parametrize("function", SHORTCUTS)
def test_checks_and_shortcuts_are_left_out(function):
    module = Around(function)
    trace = traced(module)
    assert not trace.forks
    assert trace.proven
    for ids in TEXTS:
        assert_computes(trace.logits, module, ids)


@pytest.mark.parametrize("function", FORKS)
def test_any_other_branch_keeps_both_sides(function):
    module = Around(function)
    trace = traced(module)
    source, start = inspect.getsourcelines(function)
    (offset,) = (offset for offset, line in enumerate(source) if " if " in line)
    assert trace.forks == [f"test_branches.py:{start + offset}"]
    for ids in TEXTS:
        assert_computes(trace.logits, module, ids)


def test_too_many_forks_are_refused_with_the_line():
    def many(m, x, ids):
        for token in range(7):
            x = m.layer(x) if ids[0, 0] > token else x
        return x

    with pytest.raises(Unsupported, match=r"test_branches.py:\d+ branches on the tokens in more ways than 64"):
        traced(Around(many))


def rounded_count(m, x, ids):
    count = (ids == 19).sum()
    return x * count if count.bool().float() < 0.5 else x * count.clamp(min=1)


def checks_a_type(m, x, ids):
    if (ids == 19).any():
        count = (ids == 19).sum().item()
        assert isinstance(count, int)
        x = x * (count + 1)
    return x


@pytest.mark.parametrize(
    "function",
    [
        rounded_count,
        checks_a_type,
        lambda m, x, ids: x * 2 if x[ids == 19].isnan().all() else x,
        lambda m, x, ids: x * 2 if ((x.abs() + 1)[ids == 19] == 0).all() else x,
    ],
    ids=["a fractional bound on a bool", "a check of a number's type", "all of none are NaN", "all of none are 0"],
)
def test_a_side_that_some_ids_take_is_not_dropped(function):
    module = Around(function)
    graph = traced(module, batched=False).logits
    for ids in ([[1, 2, 3]], [[1, 19, 19]]):
        assert_computes(graph, module, torch.tensor(ids))


@pytest.mark.parametrize(
    "test",
    [
        lambda n: isinstance(n, int),
        lambda n: isinstance(n + 1, numbers.Integral),
        lambda n: isinstance(n / 2, int | float),
        lambda n: isinstance(n, torch.SymInt),
        lambda n: isinstance(n > 2, bool),
        lambda n: (n > 2) is True,
        lambda n: type(n) is int,
        lambda n: type(int(n)) is int and int in NUMBERS,
        lambda n: type(torch.ones(n).sum()) is torch.Tensor,
        torch.is_tensor,
    ],
)
@pytest.mark.parametrize("size", [lambda ids: ids.shape[1], lambda ids: (ids[..., None] == 19).nonzero().shape[0]])
def test_a_test_on_the_type_of_a_size_takes_the_originals_side(test, size):
    module = Around(lambda m, x, ids: x * 2 if test(size(ids)) else x)
    assert_computes(traced(module, batched=False).logits, module, torch.tensor([[19, 19, 19, 1]]))
    assert "isinstance" not in globals()


@pytest.mark.parametrize(
    "bounds",
    [lambda few, many: (0, many), lambda few, many: (few, few + many), lambda few, many: (1, 1 + many)],
)
def test_a_count_past_the_end_is_not_the_size_of_its_slice(bounds):
    def function(m, x, ids):
        few, many = torch.stack([(ids == 1).sum(), (ids == 19).sum()]).tolist()
        return x * m.gain[:3][slice(*bounds(few, many))].shape[0]

    module = Around(function)
    graph = traced(module, batched=False).logits
    for ids in ([[1, 19, 3]], [[1, 19, 19, 19, 19, 19]]):
        assert_computes(graph, module, torch.tensor(ids))


@pytest.mark.parametrize("count", [lambda x: x.bincount(minlength=4), lambda x: F.one_hot(x, 4).sum(0)])
def test_counts_that_share_out_the_tokens_are_the_sizes_of_their_slices(count):
    def function(m, x, ids):
        flat, chosen, start, parts = x.flatten(0, 1), ids.flatten() % 4, 0, []
        for size in count(chosen).tolist():
            parts.append(flat[start : start + size].view(size, 4, 4).mT.flatten(1) * torch.ones(size, 1))
            start += size
        return torch.cat(parts).view_as(x)

    module = Around(function)
    assert_computes(traced(module).logits, module, some_ids(1, 9))
