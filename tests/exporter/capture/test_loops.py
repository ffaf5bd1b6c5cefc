"""A loop is traced for a few turns, and its graph is trusted only as far as the code goes on alike."""

from collections import deque

import pytest
import torch
from torch.nn import functional as F

from graphs import Around, traced
from kvport_exporter.verify.inputs import coverage

FAR, CONTEXT = 9000, 16384


def context_of(function, context=CONTEXT):
    trace = traced(Around(function), context)
    return coverage(trace, trace.context).context


def loop(change):
    def function(m, x, ids):
        state, states, steps = torch.zeros_like(x[:, 0]), [], x.unbind(1)
        for t in range(x.shape[1]):
            states.append(state := change(state, t, x.shape[1]) + steps[t])
        return torch.stack(states, 1)

    return function


COUNTED = {
    "a reset": (lambda state, t, length: state * 0 if t % FAR == FAR - 1 else state, FAR - 1),
    "a late clamp": (lambda state, t, length: state.clamp(max=1e6) if t > FAR else state, FAR + 1),
    "a floor under a rate": (lambda state, t, length: state / min(t + 1, FAR), FAR),
    "a staircase": (lambda state, t, length: state * (1 + t // FAR), FAR),
    "a test on the length": (lambda state, t, length: state * 2 if length > FAR else state, FAR),
    "a test from the end": (lambda state, t, length: state * 2 if t == length - FAR else state, FAR - 1),
    "a test that changes nothing": (lambda state, t, length: state.detach() if t % 32 == 0 else state, CONTEXT),
    "a smooth rate": (lambda state, t, length: state * (1 - 0.9 ** (t + 1)), CONTEXT),
}


@pytest.mark.parametrize("name", COUNTED)
def test_a_counter_is_followed_for_the_whole_context(name):
    change, context = COUNTED[name]
    assert context_of(loop(change)) == context


def by_enumerate(m, x, ids):
    states = [x[:, 0] * 0]
    for t, step in enumerate(x.unbind(1)):
        states.append(step + states[-1] * (t != 90))
    return torch.stack(states[1:], 1)


def by_its_own_count(m, x, ids):
    states, count = [x[:, 0] * 0], 0
    for step in x.unbind(1):
        states.append(step + states[-1] * (count != 90))
        count += 1  # noqa: SIM113
    return torch.stack(states[1:], 1)


def by_the_lists_length(m, x, ids):
    states = [x[:, 0] * 0]
    for step in x.unbind(1):
        states.append(step + states[-1] * (len(states) != 91))
    return torch.stack(states[1:], 1)


def by_a_full_list(m, x, ids):
    states = [x[:, 0] * 0]
    for step in x.unbind(1):
        states.append(step + (states[-1] if len(states) <= 90 else states[-1] - states[-90]))
    return torch.stack(states[1:], 1)


def by_a_bounded_queue(m, x, ids):
    state, states, recent = x[:, 0] * 0, [], deque(maxlen=90)
    for step in x.unbind(1):
        recent.append(step)
        states.append(state := state + step * recent[0])
    return torch.stack(states, 1)


def by_a_slice_of_a_list(m, x, ids):
    states = [x[:, 0] * 0]
    for step in x.unbind(1):
        states.append(step + states[-1] * states[-90:][0])
    return torch.stack(states[1:], 1)


@pytest.mark.parametrize(
    "function",
    [by_enumerate, by_its_own_count, by_the_lists_length, by_a_full_list, by_a_bounded_queue, by_a_slice_of_a_list],
)
def test_any_way_of_counting_is_seen(function):
    assert context_of(function, 120) == 90


def test_a_slice_after_the_loop_counts_nothing():
    def function(m, x, ids):
        states = [x[:, 0] * 0]
        for step in x.unbind(1):
            states.append(step + states[-1])
        return torch.stack(states[1:], 1)

    assert context_of(function, 100_000) == 100_000


def doubling(limit):
    def function(m, x, ids):
        gap = 1
        while gap < x.shape[1] and gap < limit:
            x, gap = x + F.pad(x, (0, 0, gap, 0))[:, : x.shape[1]], 2 * gap
        return x

    return function


@pytest.mark.parametrize("limit", [8192, CONTEXT])
def test_a_doubling_scan_holds_as_far_as_it_reaches(limit):
    assert context_of(doubling(limit)) == limit


def test_a_step_that_only_a_second_chunk_meets_ends_the_context():
    def function(m, x, ids):
        carried, outputs = 0, []
        for chunk in x.split(64, 1):
            outputs.append(chunk.cumsum(1) + carried)
            carried = outputs[-1][:, -1:].clamp(max=1e6)
        return torch.cat(outputs, 1)

    assert context_of(function) == 64


def test_a_loop_over_long_segments_is_verified_past_its_first():
    def function(m, x, ids):
        return torch.cat([x[:, start : start + FAR].cumsum(1) for start in range(0, x.shape[1], FAR)], 1)

    assert max(dict(coverage(traced(Around(function), CONTEXT), CONTEXT).lengths)) == CONTEXT


def test_a_loop_that_changes_at_a_number_in_its_code_takes_few_long_traces():
    lengths = []

    def function(m, x, ids):
        states = [x[:, 0] * 0]
        for step in x.unbind(1):
            states.append(step + states[-1] * (len(states) != 151))
        lengths.append(len(states) - 1)
        return torch.stack(states[1:], 1)

    assert context_of(function, 200) == 150
    assert [length for length in lengths if length > 100] == [200, 150, 151]


def doubles(x):
    gap = 1
    while gap < x.shape[1]:
        x, gap = x + F.pad(x, (0, 0, gap, 0))[:, : x.shape[1]] / 9, 2 * gap
    return x


def halves_by_hundreds(x):
    for _ in range(x.shape[1] // 100):
        x = x / 2
    return x


def counts_hundreds(x):
    for _ in range(x.shape[1] // 100):
        pass
    return x


@pytest.mark.parametrize("is_last", [False, True], ids=["before it", "on its stacked results"])
@pytest.mark.parametrize(("other", "context"), [(doubles, 32), (halves_by_hundreds, 99), (counts_hundreds, 150)])
def test_a_loop_beside_a_rolled_one_ends_the_context_where_it_changes_the_graph(other, context, is_last):
    plain = loop(lambda state, t, length: state / 2)

    def function(m, x, ids):
        return other(plain(m, x, ids)) if is_last else plain(m, other(x), ids)

    assert context_of(function, 150) == context
