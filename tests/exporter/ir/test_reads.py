"""The dependence analysis against brute force, on random programs that move, mask and sum along the positions."""

import math
import random

import pytest
import torch
from torch.nn import functional

from graphs import Around, traced
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir.analysis.ranges import Ranges
from kvport_exporter.ir.analysis.reads import of_tokens, reads_of
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.ops import InputIds

CONTEXT = 18


def steps(x):
    return torch.arange(x.shape[1])


def band(x, n):
    return (steps(x) <= steps(x)[:, None] + n % 2) & (steps(x)[:, None] - steps(x) <= 2 * n)


def blocks(x, n):
    return functional.pad(x, (0, 0, 0, -x.shape[1] % n), value=n).unflatten(1, (-1, n))


STEPS = [
    lambda x, y, n: functional.pad(x, (0, 0, n, 0), value=n)[:, : x.shape[1]],
    lambda x, y, n: functional.pad(x, (0, 0, 2, n))[:, n : x.shape[1] + n],
    lambda x, y, n: x.roll(n - 2, 1),
    lambda x, y, n: x * (steps(x) >= n)[:, None],
    lambda x, y, n: torch.where((steps(x) < x.shape[1] - n + 2)[:, None], x, y),
    lambda x, y, n: x[:, (steps(x) + n - 3).clamp(0, x.shape[1] - 1)],
    lambda x, y, n: x[:, steps(x) // n],
    lambda x, y, n: x.gather(1, (steps(x)[:, None] - n * (y > 0)).clamp(min=0)),
    lambda x, y, n: x.cumsum(1),
    lambda x, y, n: x.cummax(1).values,
    lambda x, y, n: band(x, n).float() @ x,
    lambda x, y, n: (x @ y.mT).masked_fill(~band(x, n), (-math.inf, -1e9, 0.0)[n - 2]).softmax(-1) @ y,
    lambda x, y, n: blocks(x, n).cumsum(2).flatten(1, 2)[:, : x.shape[1]],
    lambda x, y, n: blocks(x, n).amax(2)[:, steps(x) // n],
    lambda x, y, n: functional.conv1d(x.mT, torch.ones(16, 1, 3), padding=2, groups=16).mT[:, n % 2 :][:, : x.shape[1]],
    lambda x, y, n: torch.where(y.sigmoid() > n - 2.5, x.flip(1), x),
    lambda x, y, n: (x - y).relu().tanh() - n,
    lambda x, y, n: torch.maximum(x, y) / (y.abs() + n),
    lambda x, y, n: x * y,
]


def program(seed):
    chance = random.Random(seed)
    plan = [(chance.choice(STEPS), chance.randrange(count + 1), chance.randint(2, 4)) for count in range(3)]

    def function(m, x, _):
        values = [m.layer(x)]
        for step, other, number in plan:
            values.append(step(values[-1], values[other], number))
        return values[-1]

    return Around(function)


@pytest.mark.parametrize("seed", range(40))
def test_a_value_is_fixed_by_the_tokens_up_to_its_last_position_and_lies_in_its_range(seed):
    module = program(seed)
    try:
        trace = traced(module, CONTEXT, batched=False)
    except Unsupported:
        pytest.skip("the tracer does not take this program")
    given = {node: of_tokens(CONTEXT, 2, Ranges()(node)) for node in walk(trace.logits) if isinstance(node, InputIds)}
    reads, bounds = reads_of(trace.logits, CONTEXT, given), Ranges()(trace.logits)
    ids, others = torch.randint(20, (2, 1, CONTEXT), generator=torch.Generator().manual_seed(seed))
    whole = module(ids)
    for low, high in (reads.range[:2], bounds[:2]):
        assert ((low - 1e-5 <= whole) & (whole <= high + 1e-5)).all()
    for length in filter(trace.lengths.__getitem__, range(1, CONTEXT)):
        is_fixed = (reads.last < length).expand_as(whole)[:, :length]
        for text in (ids[:, :length], torch.cat([ids[:, :length], others[:, length:]], 1)):
            torch.testing.assert_close(
                module(text)[:, :length][is_fixed], whole[:, :length][is_fixed], rtol=1e-3, atol=1e-3
            )
