"""Recognises the diagonal recurrence h = a · h + b, however it is parallelised: real, complex or in logarithms.

total = log(a).cumsum(1)                             becomes        h = Scan(a, b; h = a · h + b, carried=True)
h = exp(total) * (b * exp(-total)).cumsum(1)
"""

from collections.abc import Callable, Iterator
from itertools import chain, permutations, product

import torch

from kvport_exporter.ir import build
from kvport_exporter.ir.complex_numbers import complex_product
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Binary, Constant, Unary
from kvport_exporter.ir.stateful import Argument, Result, Scan
from kvport_exporter.passes.cache.mixers.algebra import EXPONENTIAL, MAX_PLUS, is_made_of
from kvport_exporter.passes.cache.region import Region, is_close

_FEW = 4

Update = Callable[[Node, Node, Node], Node]


def _exp(x: Node) -> Node:
    return Unary("exp", x)


_UPDATES: tuple[tuple[Update, float, frozenset[str]], ...] = (
    (lambda h, a, b: build.add(build.mul(a, h), b), 0, EXPONENTIAL),
    (lambda h, a, b: build.add(build.mul(_exp(a), h), b), 0, EXPONENTIAL),
    (lambda h, a, b: build.add(build.mul(_exp(a), h), _exp(b)), 0, EXPONENTIAL),
    (lambda h, a, b: build.log_add_exp(build.add(a, h), b), -torch.inf, EXPONENTIAL),
    (lambda h, a, b: Binary("maximum", build.add(a, h), b), -torch.inf, MAX_PLUS),
)
"""Each update, with its empty initial state and the ops that a region may use to compute it."""


def as_diagonal(region: Region, length: int) -> Node | None:
    """Return the `Scan` that the region computes on a text of this length, if there is one."""
    if len(region.arguments) > 4 or any(x.dtype != torch.float32 for x in (region.output, *region.arguments)):
        return None
    algebras = {algebra for algebra in (EXPONENTIAL, MAX_PLUS) if is_made_of(region, algebra)}
    if not algebras:
        return None
    expected = region.run(sample := region.sample(length))
    few = [x[:_FEW] for x in sample]
    candidates = chain(
        _real(region, (sample, expected), algebras), _complex(region, length) if EXPONENTIAL in algebras else ()
    )
    for found in candidates:
        if is_close(region.run(few, found), expected[:_FEW]) and is_close(region.run(sample, found), expected):
            return found
    return None


def _real(region: Region, run: tuple, algebras: set[frozenset[str]]) -> Iterator[Node]:
    """Yield the real recurrences that the region's two inputs could feed."""
    width = region.layout.width
    pairs = permutations(region.arguments) if len(region.arguments) == 2 else ()
    for (a, b), (update, nothing, algebra) in product(pairs, _UPDATES):
        if algebra in algebras and b.shape[2] == width and not width % a.shape[2]:
            yield from (_scan(region, update, a, b, start) for start in _starts(region, update, nothing, a, b, run))


def _complex(region: Region, length: int) -> Iterator[Node]:
    """Yield the complex recurrences. The inputs are real and imaginary parts, and the output is Re(constant · h)."""
    inputs, width = region.arguments, region.layout.width
    if length < _FEW or any(x.shape[2] != width for x in inputs):
        return
    zeros = build.full(inputs[0].shape, 0)
    if len(inputs) == 2:  # Then a is a constant, and shows in how an impulse fades.
        still = torch.zeros(length, width).double()
        impulse = still.index_fill(0, torch.tensor(0), 1)
        response = torch.complex(region.run([impulse, still]), -region.run([still, impulse]))
        a = [build.expand(part, zeros.shape) for part in _parts(response[1] / response[0])]
        yield _complex_scan(region, [*a, *inputs], _parts(response[0]))
    for order, factor in product(permutations(inputs) if len(inputs) > 2 else (), (1 + 0j, -1j)):
        yield _complex_scan(region, [*order, zeros][:4], _parts(torch.tensor(factor)))


def _parts(z: torch.Tensor) -> list[Node]:
    return [Constant(z.real.float()), Constant(z.imag.float())]


def _complex_scan(region: Region, inputs: list[Node], factor: list[Node]) -> Node:
    shape = (region.batch, region.layout.width)
    slices = tuple(Argument(f"complex slice {index}", shape, torch.float32) for index in range(4))
    states = tuple(Argument(f"complex state {index}", shape, torch.float32) for index in range(2))
    kept = complex_product(build.mul, slices[:2], states)
    new = tuple(map(build.add, kept, slices[2:]))
    sequences, initial = tuple(build.move(x, 1, 0) for x in inputs), (build.full(shape, 0),) * 2
    scan = Scan(sequences, initial, slices, states, new, complex_product(build.mul, new, factor)[:1], carried=True)
    return build.move(Result(scan.at(region.output.origin), 0), 0, 1)


def _starts(region: Region, update: Update, nothing: float, a: Node, b: Node, run: tuple) -> list[torch.Tensor]:
    """Return the initial states to try: the empty one, and one that explains the first output."""
    width, first = region.layout.width, [x[:1] for x in run[0]]
    if nothing:
        return [torch.full((width,), nothing), torch.zeros(width)]
    from_zero, from_one = (
        region.run(first, _scan(region, update, a, b, torch.full((width,), start)))[0] for start in (0.0, 1.0)
    )
    return [torch.zeros(width), ((run[1][0] - from_zero) / (from_one - from_zero)).float()]


def _scan(region: Region, update: Update, a: Node, b: Node, start: torch.Tensor) -> Node:
    """Build the recurrence. If `a` has fewer channels than `b`, each serves a run of them."""
    shapes = [(region.batch, a.shape[2], x.shape[2] // a.shape[2]) for x in (a, b)]
    slices = tuple(Argument(f"diagonal slice {index}", shape, b.dtype) for index, shape in enumerate(shapes))
    state = Argument("diagonal state", shapes[1], b.dtype)
    sequences = tuple(
        build.reshape(build.move(x, 1, 0), (x.shape[1], *shape)) for x, shape in zip((a, b), shapes, strict=True)
    )
    initial = build.expand(Constant(start.reshape(shapes[1][1:])), shapes[1])
    new = update(state, *slices)
    scan = Scan(sequences, (initial,), slices, (state,), (new,), (new,), carried=True).at(region.output.origin)
    return build.reshape(build.move(Result(scan, 0), 0, 1), b.shape)
