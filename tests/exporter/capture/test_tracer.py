"""A trace computes what its module does, and knows at which lengths."""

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


SPELLINGS = {
    "len and int": lambda m, x, ids: x.view(len(x), int(x.size(1)), 2, -1).flip(2).flatten(2) * float(len(ids[0])),
    "math": lambda m, x, ids: x * math.log(x.shape[1] + 1) / math.sqrt(x.shape[1]) * x.shape[1] ** -0.5,
    "a size as a tensor": lambda m, x, ids: x / torch.tensor([x.shape[1]]),
    "a NumPy table": lambda m, x, ids: x + torch.from_numpy(np.sin(np.arange(x.shape[1], dtype=np.float32)))[:, None],
    "a cache keyed by the length": lambda m, x, ids: x + cached_steps(x.shape[1]),
    "padding to whole chunks": lambda m, x, ids: (
        F.pad(x, (0, 0, 0, -x.shape[1] % 8)).unflatten(1, (-1, 8)).cumsum(2).flatten(1, 2)[:, : x.shape[1]]
    ),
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


def test_a_path_with_a_clamp_of_its_own_is_not_left_to_samples():
    (path,) = traced(Around(lambda m, x, ids: x.clamp(max=500) if x.shape[1] > 99 else x)).others
    assert path.differs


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
