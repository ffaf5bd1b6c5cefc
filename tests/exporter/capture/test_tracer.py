"""A trace computes what its module does, and knows at which lengths."""

import json
import math
from functools import lru_cache

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from graphs import Around, assert_computes, nodes_of, some_ids, traced
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.stateful import Scan


@lru_cache
def cached_steps(length):
    return torch.arange(length)[:, None].float()


def written_in_place(m, x, ids):
    y = torch.zeros_like(x)
    y[:, 1:, ::2] = x[:, :-1, 1::2]
    y[..., 3].mul_(2)
    y[ids > 9] += 1
    return y


def masked_by_indices(m, x, ids):
    scores, (rows, columns) = x @ x.mT, torch.triu_indices(x.shape[1], x.shape[1], 1)
    scores[..., rows, columns] = -math.inf
    return scores.softmax(-1) @ x


def grouped(m, x, ids):
    order, ends = ids.flatten().argsort(stable=True), F.one_hot(ids.flatten() // 7, 3).sum(0).cumsum(0).int()
    products = torch._grouped_mm(x.flatten(0, 1)[order], m.qkv.weight.view(3, 16, 16), offs=ends)
    return products[order.argsort()].view_as(x)


SPELLINGS = {
    "len and int": lambda m, x, ids: x.view(len(x), int(x.size(1)), 2, -1).flip(2).flatten(2) * float(len(ids[0])),
    "math": lambda m, x, ids: x * math.log(x.shape[1] + 1) / math.sqrt(x.shape[1]) * x.shape[1] ** -0.5,
    "bools as numbers": lambda m, x, ids: x * (True * x.shape[1] - True) + (x.shape[1] // True) * (x.shape[1] > False),
    "a size as a tensor": lambda m, x, ids: x / torch.tensor([x.shape[1]]),
    "a NumPy table": lambda m, x, ids: x + torch.from_numpy(np.sin(np.arange(x.shape[1], dtype=np.float32)))[:, None],
    "a cache keyed by the length": lambda m, x, ids: x + cached_steps(x.shape[1]),
    "padding to whole chunks": lambda m, x, ids: (
        F.pad(x, (0, 0, 0, -x.shape[1] % 8)).unflatten(1, (-1, 8)).cumsum(2).flatten(1, 2)[:, : x.shape[1]]
    ),
    "a table kept under the length": lambda m, x, ids: (
        x * ({}.setdefault(x.shape[1], m.gain) if x.shape[1] > 40 else m.gain)
    ),
    "a table kept under a version": lambda m, x, ids: x * {}.setdefault(m.gain._version, m.gain),
    "whole blocks of a plain length": lambda m, x, ids: (
        x + x[:, : json.loads(json.dumps(x.shape[1])) // 8 * 8].sum(1, keepdim=True)
    ),
    "a capacity": lambda m, x, ids: (
        x * F.one_hot(ids % 2, max(x.shape[1] // 3, 4)).float().mean(-1, True).clamp(max=1 / max(x.shape[1] // 3, 4))
    ),
    "a range with a float step": lambda m, x, ids: x * torch.arange(x.shape[1] - 1, -1, -1.0)[:, None],
    "a mask by its indices": masked_by_indices,
    "bags of rows": lambda m, x, ids: sum(
        F.embedding_bag(x.flatten(0, 1).topk(3).indices, m.embed.weight, mode=mode, padding_idx=padding).view_as(x)
        for mode in ("sum", "mean", "max")
        for padding in (None, 2)
    ),
    "a grouped product": grouped,
    "writes to views": written_in_place,
    "a number from a table": lambda m, x, ids: x * (torch.arange(x.shape[1]).max().item() + 1),
    "a number from the ids": lambda m, x, ids: x * (int((ids > 3).sum()) + 1) / float(x.abs().max()),
    "an operator with no rule": lambda m, x, ids: x * torch.hann_window(x.shape[1])[:, None],
    "complex activations": lambda m, x, ids: torch.view_as_real(
        torch.complex(x[..., :8], x[..., 8:]).exp().conj() ** 2 / (2 + 1j)
    ).flatten(2),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_one_graph_serves_every_size(name):
    if SPELLINGS[name] is grouped and not hasattr(torch, "_grouped_mm"):
        pytest.skip("This torch has no grouped product.")
    module = Around(SPELLINGS[name])
    trace = traced(module, context=60)
    assert trace.lengths[1:].all()
    for batch, length in ((1, 1), (3, 8), (2, 60)):
        assert_computes(trace.logits, module, some_ids(batch, length))


TESTS = {
    "a band": (lambda ids: 60 < ids.shape[1] < 200, range(61, 200)),
    "multiples": (lambda ids: ids.size(1) % 64 == 0, range(64, 401, 64)),
    "one length, by len": (lambda ids: len(ids[0]) == 333, [333]),
    "a tuple": (lambda ids: ids.shape[1] in (5, 77), [5, 77]),
    "a set": (lambda ids: ids.shape[1] in {5, 77}, [5, 77]),
    "a set, of all tokens": (lambda ids: ids.numel() in {5, 77}, [5, 77]),
    "all tokens": (lambda ids: ids.numel() >= 390, range(390, 401)),
    "a logarithm": (lambda ids: math.log2(ids.shape[1]) > 8, range(257, 401)),
    "a tensor": (lambda ids: bool(torch.arange(ids.shape[1])[-1] == 122), [123]),
    "a slice": (lambda ids: ids[:, :300].shape[1] < ids.shape[1], range(301, 401)),
}


@pytest.mark.parametrize("name", TESTS)
def test_every_test_on_the_length_is_seen(name):
    test, taken = TESTS[name]
    trace = traced(Around(lambda m, x, ids: m.layer(x) if test(ids) else x))
    assert np.flatnonzero(~trace.lengths)[1:].tolist() == list(taken)
    assert np.flatnonzero(np.logical_or.reduce([path.lengths for path in trace.others])).tolist() == list(taken)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.clamp(max=500),
        lambda x: x - F.softplus(x - 30),
        lambda x: x - (1 + (x - 30).exp()).log(),
        lambda x: x * (1 + (x.shape[1] % 77 == torch.arange(x.shape[1]) + 50))[:, None],
    ],
    ids=["clamp", "soft clip", "soft clip by hand", "a table that follows the length"],
)
def test_a_path_with_a_rare_step_of_its_own_is_not_left_to_samples(change):
    (path,) = traced(Around(lambda m, x, ids: change(x) if x.shape[1] > 99 else x)).others
    assert path.differs


@pytest.mark.parametrize("size", [lambda ids: ids.shape[1], lambda ids: ids.numel()])
def test_a_rare_step_at_lengths_that_only_a_survey_finds_is_not_left_to_samples(size):
    def function(m, x, ids):
        return x.clamp(max=500) if size(ids) in {31, 39} else m.layer(x) if size(ids) in {27, 45} else x

    paths = [(*np.flatnonzero(path.lengths), path.differs) for path in traced(Around(function), 48).others]
    assert paths == [(27, False), (31, True), (39, True), (45, False)]


@pytest.mark.parametrize(
    "rare",
    [
        lambda m, x, ids, long: x.masked_fill(ids[..., None] == 13, 1.0 if long else 0.0),
        lambda m, x, ids, long: x + (x - 9).relu() * (3 if long else 2),
        lambda m, x, ids, long: x * (m.gain.repeat(2) > (0.1 if long else 0.2))[ids][..., None],
        lambda m, x, ids, long: x + (x[..., :1] if long else x[..., 1:2]).sub(9).relu(),
    ],
    ids=["filling", "gain", "table", "input"],
)
def test_two_paths_must_do_the_same_around_a_rare_step(rare):
    (path,) = traced(Around(lambda m, x, ids: rare(m, x, ids, bool(x.shape[1] > 99)))).others
    assert path.differs


@pytest.mark.parametrize("function", [torch.erfc, torch.expm1, torch.log1p])
def test_tiny_results_keep_their_digits(function):
    values = torch.linspace(-3, 9, 320) if function is torch.erfc else torch.logspace(-30, 1, 320)
    module = Around(lambda m, x, ids: function(values.view(20, 16)[ids]).log())
    assert_computes(traced(module).logits, module, torch.arange(20)[None])


@pytest.mark.parametrize(("window", "verified_to"), [(400, 0), (300, 400)])
def test_another_kernel_needs_no_long_sample_if_its_mask_is_the_same(window, verified_to):
    def function(m, x, ids):
        q, k, v = m.qkv(x).chunk(3, -1)
        if x.shape[1] <= 99:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        visible = torch.ones(x.shape[1], x.shape[1]).tril().triu(-window)
        return (q @ k.mT / 4).masked_fill(visible == 0, -math.inf).softmax(-1) @ v

    (path,) = traced(Around(function)).others
    assert (path.differs, path.verified_to) == (False, verified_to)


def test_a_single_token_with_a_rare_step_of_its_own_is_in_the_graph():
    module = Around(lambda m, x, ids: x.clamp(max=0.5) if x.shape[1] == 1 else x)
    trace = traced(module)
    assert trace.lengths[1:].all() and not trace.others
    for length in (1, 2):
        assert_computes(trace.logits, module, some_ids(2, length))


def test_a_model_that_refuses_long_texts_has_a_shorter_context():
    def limited(m, x, ids):
        assert x.shape[1] <= 128
        return x

    trace = traced(Around(limited))
    assert (trace.context, trace.others) == (128, [])


def test_a_loop_is_one_scan_whatever_the_context():
    def loop(m, x, ids):
        state, states = m.gain, []
        for step in x.unbind(1):
            states.append(state := torch.tanh(m.layer(step) + state))
        return torch.stack(states, 1)

    module = Around(loop)
    trace = traced(module, context=100_000)
    assert len(nodes_of(trace.logits, Scan)) == 1
    assert len(walk(trace.logits)) < 25
    assert_computes(trace.logits, module, some_ids(3, 50))


def test_a_python_number_from_the_ids_is_refused_with_its_line():
    with pytest.raises(Unsupported, match=r"test_tracer.py:\d+ needs a Python number that depends on the tokens"):
        traced(Around(lambda m, x, ids: x * [1, 2, 3][ids[0, 0] % 3]))


def test_a_table_that_is_read_into_python_is_known_at_every_length():
    def function(m, x, ids):
        steps = torch.arange(x.shape[1])[None]
        restarts = (torch.diff(steps, prepend=steps[:, :1] - 1) != 1).cumsum(-1)
        return m.layer(x) if (restarts[:, -1] == 0).all() and steps.max() % 9973 != 9000 else x

    trace = traced(Around(function), context=20_000)
    assert np.flatnonzero(~trace.lengths).tolist() == [0, 9001, 18974]
    assert not trace.assumed


def test_a_table_too_large_for_the_tracer_is_not_taken_for_the_models_own_limit():
    def function(m, x, ids):
        if x.shape[1] > 40_000:
            return x * (torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])).max().item()
        return x

    trace = traced(Around(function), context=50_000)
    assert trace.context == 50_000
    assert [(path.differs, np.argmax(path.lengths)) for path in trace.others] == [(True, 40_001)]
