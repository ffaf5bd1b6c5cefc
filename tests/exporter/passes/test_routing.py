"""Tokens that are picked or sorted keep the cache only if each one goes back to its own place."""

import pytest
import torch

from graphs import Around, assert_computes, some_ids, traced
from kvport_exporter.errors import Unsupported
from kvport_exporter.passes.cache.kv_cache import add_kv_cache
from kvport_exporter.passes.cache.states import add_states


def cached(function):
    trace = traced(module := Around(function), 16)
    return add_kv_cache(add_states(trace.logits, trace, rerun=False)[0], 16)[0], module


def marked(read):
    def function(m, x, ids):
        b, t = (ids == 13).nonzero(as_tuple=True)
        return x.index_put((b, t), read(m, x, b, t))

    return function


def in_order(x, keys):
    return x.gather(1, keys.argsort(1)[..., None].expand_as(x))


def back(x, keys):
    return torch.zeros_like(x).scatter(1, keys.argsort(1)[..., None].expand_as(x), x)


def flat(indices):
    return lambda m, x, ids: x.flatten(0, 1)[indices(torch.arange(ids.numel()))].view_as(x)


def twice_each(invert):
    def function(m, x, ids):
        order = torch.stack([ids, ids % 3], -1).flatten().argsort()
        return m.layer(x.flatten(0, 1)[order // 2])[invert(order)].view(*ids.shape, 2, -1).sum(2)

    return function


def inverse(order):
    return torch.zeros_like(order).index_put((order,), torch.arange(order.shape[0]))


def from_other_marks(m, x, ids):
    return x.index_put(((ids == 13),), x[ids == 14])


def flat_positions(m, x, ids):
    return m.embed((ids.flatten() + torch.arange(ids.numel()) % ids.shape[1]) % 20).view_as(x)


def by_two_masks(m, x, ids):
    weights, chosen = x.topk(2)
    mask = (chosen == 3).any(-1)
    return x.index_put((mask,), x[mask] * weights[chosen == 3][:, None])


KEPT = {
    "a mask and its rows": by_two_masks,
    "picked": marked(lambda m, x, b, t: m.layer(x[b, t])),
    "sorted": lambda m, x, ids: back(m.layer(in_order(x, ids)), ids),
    "a channel of each": lambda m, x, ids: (
        x * x.flatten(0, 1)[torch.arange(ids.numel()), ids.flatten() % 16].view(*ids.shape, 1)
    ),
    "sorted twice": twice_each(torch.argsort),
    "inverse": twice_each(inverse),
}
MIXED = {
    "the token before": marked(lambda m, x, b, t: x[b, t - 1]),
    "half the position": marked(lambda m, x, b, t: x[b, t // 2]),
    "a table of positions": marked(lambda m, x, b, t: m.embed(t)),
    "another mark's token": from_other_marks,
    "never put back": lambda m, x, ids: in_order(x, ids),
    "never picked": lambda m, x, ids: back(x, ids),
    "put back in another order": lambda m, x, ids: back(in_order(x, ids), ids % 3),
    "joined out of order": lambda m, x, ids: back(in_order(x, ids) + x, ids),
    "a flat shift": flat(lambda every: (every - 1).clamp(min=0)),
    "flat positions": flat_positions,
    "flat numbers": lambda m, x, ids: m.embed((ids.flatten() + torch.arange(ids.numel())) % 20).view_as(x),
}


@pytest.mark.parametrize("name", KEPT)
def test_tokens_that_go_back_to_their_places_keep_the_cache(name):
    assert_computes(*cached(KEPT[name]), some_ids(2, 12))


@pytest.mark.parametrize("name", MIXED)
def test_a_place_in_the_pass_is_no_position_in_the_text(name):
    with pytest.raises(Unsupported):
        cached(MIXED[name])
