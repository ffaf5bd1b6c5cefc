"""A branch on the ids is a check, a proven shortcut, or in the graph with both its sides."""

import pytest
import torch

from graphs import Around, assert_computes, some_ids, traced
from kvport_exporter.errors import Unsupported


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


TEXTS = [some_ids(1, 30), *(torch.full((1, 4), token) for token in range(0, 20, 1)), torch.tensor([[7, 9, 3]])]


@pytest.mark.parametrize("function", [checks, skips_by_mask, skips_by_count, halts_early, clamps_if_needed])
def test_checks_and_shortcuts_are_left_out(function):
    module = Around(function)
    trace = traced(module)
    assert not trace.forks and not trace.assumed
    assert bool(trace.proven) == (function is not checks)
    for ids in TEXTS:
        assert_computes(trace.logits, module, ids)


@pytest.mark.parametrize("function", [clamps_further, uses_another_mask, looks_at_the_first, counts, needs_two_tokens])
def test_any_other_branch_keeps_both_sides(function):
    module = Around(function)
    trace = traced(module)
    assert trace.forks == [f"test_branches.py:{function.__code__.co_firstlineno + 1}"]
    for ids in TEXTS:
        assert_computes(trace.logits, module, ids)


def test_too_many_forks_are_refused_with_the_line():
    def many(m, x, ids):
        for token in range(5):
            x = m.layer(x) if ids[0, 0] > token else x
        return x

    with pytest.raises(Unsupported, match=r"test_branches.py:\d+ branches on the tokens in more ways than 8"):
        traced(Around(many))
