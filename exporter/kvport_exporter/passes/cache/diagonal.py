"""Recognising h = a · h + b for each channel, however it is computed in parallel, and its forms in logarithms."""

from collections.abc import Callable
from itertools import permutations, product

import torch

from kvport_exporter.ir import build
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Binary, Constant, Unary
from kvport_exporter.ir.stateful import Argument, Result, Scan
from kvport_exporter.passes.cache.region import Region, close

Update = Callable[[Node, Node, Node], Node]


def _exp(x: Node) -> Node:
    return Unary("exp", x)


_UPDATES: tuple[tuple[Update, float], ...] = (
    (lambda h, a, b: build.add(build.mul(a, h), b), 0),
    (lambda h, a, b: build.add(build.mul(_exp(a), h), b), 0),
    (lambda h, a, b: build.add(build.mul(_exp(a), h), _exp(b)), 0),
    (lambda h, a, b: build.log_add_exp(build.add(a, h), b), -torch.inf),
    (lambda h, a, b: Binary("maximum", build.add(a, h), b), -torch.inf),
)
"""Each with the start that stands for nothing."""


def as_diagonal(region: Region, length: int) -> Node | None:
    width = region.layout.width
    if len(region.arguments) != 2 or any(x.dtype != torch.float32 for x in (region.output, *region.arguments)):
        return None
    runs = [(sample, region.run(sample)) for sample in region.samples(length)]
    for (first, second), (update, nothing) in product(permutations(range(2)), _UPDATES):
        a, b = region.arguments[first], region.arguments[second]
        if b.shape[2] != width or width % a.shape[2]:
            continue
        for start in _starts(region, update, nothing, a, b, runs[0]):
            found = _scan(region, update, a, b, start)
            if all(close(region.run(sample, found), y) for sample, y in runs):
                return found
    return None


def _starts(region: Region, update: Update, nothing: float, a: Node, b: Node, run: tuple) -> list[torch.Tensor]:
    """Nothing, or the start that explains the first output, which is linear in it."""
    width, first = region.layout.width, [x[:1] for x in run[0]]
    if nothing:
        return [torch.full((width,), nothing), torch.zeros(width)]
    from_zero, from_one = (
        region.run(first, _scan(region, update, a, b, torch.full((width,), start)))[0] for start in (0.0, 1.0)
    )
    return [torch.zeros(width), ((run[1][0] - from_zero) / (from_one - from_zero)).float()]


def _scan(region: Region, update: Update, a: Node, b: Node, start: torch.Tensor) -> Node:
    """A decay with fewer channels is one for each run of them."""
    shapes = [(region.batch, a.shape[2], x.shape[2] // a.shape[2]) for x in (a, b)]
    steps = tuple(Argument(f"diagonal step {index}", shape, b.dtype) for index, shape in enumerate(shapes))
    state = Argument("diagonal state", shapes[1], b.dtype)
    sequences = tuple(
        build.reshape(build.move(x, 1, 0), (x.shape[1], *shape)) for x, shape in zip((a, b), shapes, strict=True)
    )
    initial = build.expand(Constant(start.reshape(shapes[1][1:])), shapes[1])
    new = update(state, *steps)
    scan = Scan(sequences, (initial,), steps, (state,), (new,), (new,), carried=True).at(region.output.origin)
    return build.reshape(build.move(Result(scan, 0), 0, 1), b.shape)
