"""Decides whether a kernel may replace a region: only if the region is made of the kernel's own kinds of op.

Sums, products and exponentials have no special cases. Two formulas of those that agree on generic inputs are the same
formula, so a sample can find which kernel a region is. That does not hold for a clamp, for a tiny constant, or for a
table that changes far from the start. A region with one of those keeps its own ops.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from math import inf

import sympy
import torch
from torch import Tensor

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import ops
from kvport_exporter.ir.analysis.axes import sizes_worked_along, works_along_length
from kvport_exporter.ir.analysis.compact import compact
from kvport_exporter.ir.analysis.distance import depends_on_distance_alone
from kvport_exporter.ir.analysis.length import LengthInvariance
from kvport_exporter.ir.analysis.ranges import MASK, Ranges
from kvport_exporter.ir.analysis.read_rules import END
from kvport_exporter.ir.analysis.reads import reads_of
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.layers import Conv, Linear
from kvport_exporter.ir.node import Node, leaves
from kvport_exporter.ir.ops import Binary, Constant, before_layouts, kind_of, scalar_value
from kvport_exporter.ir.sizes import BATCH, LENGTH, TOTAL, axes_with, has, is_symbolic, product, resolve
from kvport_exporter.ir.stateful import Argument, Result, Scan
from kvport_exporter.passes.cache.region import Region
from kvport_exporter.passes.cache.tables import Tables

LINEAR = frozenset("add sub neg sum mean".split())
POLYNOMIAL = LINEAR | {"mul"}
EXPONENTIAL = POLYNOMIAL | {"div", "reciprocal", "exp", "log"}
MAX_PLUS = frozenset("add sub neg maximum amax".split())
"""The ops of a running maximum of sums."""
_MOVES = (ops.Layout, ops.Narrow, ops.Concat, ops.Cumsum, Argument, Scan, Result)
_SMALLEST, _LARGEST_FACTOR, _LARGEST_TERM = 1e-4, 1e4, 16
"""A number outside these bounds can hide a term from a sample, as the 1e-9 in `sum + 1e-9` does."""
_NEAR = 3
"""A table of pairs may treat distances below this apart, since every sample has them."""
_NEGLIGIBLE = 1e-24
_MAX_ELEMENTS, _MAX_IRREGULAR = 1 << 22, 1 << 28
_LONG = 1 << 20


def is_made_of(region: Region, kinds: frozenset[str], *operators: type) -> bool:
    """Return whether each op moves values, masks them by a table, or is one of these kinds or operators."""
    nodes = [node for node in region.all_nodes if node.data_dependent]
    products: set[Node] = set()
    for node in nodes:
        is_product = (kind_of(node) == "mul" or isinstance(node, ops.Matmul)) and all(
            x.data_dependent for x in node.inputs
        )
        if is_product or products.intersection(node.inputs):
            products.add(node)
    if any(kind_of(node) == "exp" for node in products):  # A recurrence takes the exponential of its gates alone.
        return False
    if _has_a_faint_term(nodes):
        return False
    stabilisers = {top for node in nodes for top in _subtracted_maximum(node)}
    return all(
        (isinstance(node, operators) or node in stabilisers or _is_allowed(node, kinds)) and _hides_nothing(node)
        for node in nodes
    )


def is_linear(region: Region) -> bool:
    """Return whether the region is a linear map: it only adds values up, each times a table."""
    products = [node for node in region.all_nodes if kind_of(node) == "mul" or isinstance(node, ops.Matmul | Conv)]
    is_scaled = not any(all(x.data_dependent for x in node.inputs) for node in products)
    return is_scaled and is_made_of(region, POLYNOMIAL, ops.Fourier, Conv)


def _is_allowed(node: Node, kinds: frozenset[str]) -> bool:
    match node:
        case ops.Take() | ops.Gather() | ops.Scatter() | ops.GatherND() | ops.ScatterND():
            return not node.indices.data_dependent
        case ops.Where():
            return not node.condition.data_dependent
        case ops.Cast():
            return {node.dtype, node.x.dtype} <= {torch.float32, torch.float64}
        case ops.Matmul() | Linear():
            return "mul" in kinds
        case ops.Opaque():
            return "div" in kinds and node.operator is torch.ops.aten.linalg_solve_triangular.default
        case ops.Reduce(kind="mean") if works_along_length(node):
            return False
        case Binary(kind="div") if not node.b.data_dependent:
            return "mul" in kinds
        case Binary(kind="minimum" | "maximum") if scalar_value(node.b) == 0 and _has_sign_by_position(node.a):
            return True
    return isinstance(node, _MOVES) or kind_of(node) in kinds


def _has_sign_by_position(x: Node) -> bool:
    """Whether x is `total[i] - total[j]` of a monotonic sum, so that a clamp of it at zero is a mask."""
    while (
        isinstance(x, ops.Layout | ops.Where) and len(sources := [one for one in x.inputs if one.data_dependent]) == 1
    ):
        x = sources[0]
    totals = {before_layouts(side) for side in x.inputs} if kind_of(x) == "sub" else set()
    if len(totals) != 1 or not isinstance(total := totals.pop(), ops.Cumsum):
        return False
    terms = Ranges()(total.x)
    return bool(terms.high <= 0 or terms.low >= 0)


def _subtracted_maximum(node: Node) -> tuple[Node, ...]:
    """Return the ops that make `top` in top + log(exp(a - top) + exp(b - top)), where its value cancels."""
    match node:
        case Binary(
            "add",
            Binary("maximum", Binary("maximum") as larger, Constant()) as top,
            ops.Unary("log", Binary("add") as total),
        ):
            exponents = [term.inputs[0] for term in total.inputs if kind_of(term) == "exp"]
            if [x.inputs for x in exponents if kind_of(x) == "sub"] == [(larger.a, top), (larger.b, top)]:
                return top, larger
    return ()


def _has_a_faint_term(nodes: list[Node]) -> bool:
    """Whether the factors on one term of a sum together make it too small for a sample, as in `1 + (x / 1000) ** 2`."""
    gains: dict[Node, float] = {}

    def gain(x: Node) -> float:
        number = None if x.data_dependent else scalar_value(before_layouts(x))
        return abs(number) if number and number > MASK else gains.get(x, 1.0)

    for node in nodes:
        inputs, kind = list(map(gain, node.inputs)), kind_of(node)
        if kind in ("add", "sub") and min(inputs) < _SMALLEST * max(inputs):
            return True
        if kind in ("mul", "div") or isinstance(node, ops.Matmul):
            found = inputs[0] / inputs[1] if kind == "div" else inputs[0] * inputs[1]
            gains[node] = min(max(found, _NEGLIGIBLE), 1 / _NEGLIGIBLE)
        elif kind in LINEAR:
            gains[node] = max(inputs)
        elif isinstance(node, ops.Layout | ops.Narrow | ops.Cumsum | ops.Cast | ops.Where):
            gains[node] = max(gain(x) for x in node.inputs if x.data_dependent)
    return False


def _hides_nothing(node: Node) -> bool:
    """Whether each constant that the op adds or multiplies by is of a size that a sample shows."""
    is_term = kind_of(node) in ("add", "sub") or isinstance(node, ops.Where)
    for table in (before_layouts(x) for x in node.inputs if not x.data_dependent):
        if isinstance(table, Constant) and table.dtype.is_floating_point and is_term:
            sizes = table.value[(table.value != 0) & (table.value > MASK)].abs()
            if len(sizes) and not _SMALLEST <= sizes.max() <= _LARGEST_TERM:
                return False
        factor = scalar_value(table) if kind_of(node) in ("mul", "div") else None
        if factor and not _SMALLEST <= abs(factor) <= _LARGEST_FACTOR:
            return False
    return True


def covering_length(region: Region) -> int:
    """Return the length at which every op has acted: each shift has moved a value, and a second chunk has begun."""
    delays: dict[Node, int] = {}
    chunk = 1
    for node in region.all_nodes:
        sizes = [size for size in sizes_worked_along(node) if has(size, LENGTH)]
        unit = max((-(-_LONG // max(resolve(size, {BATCH: 1, LENGTH: _LONG}), 1)) for size in sizes), default=0)
        delay = max(map(abs, _offsets(node)), default=0)
        delays[node] = max((delays.get(x, 0) for x in node.inputs), default=0) + delay * unit
        chunk = max(chunk, unit)
    return max(chunk, *delays.values()) + 1


def _offsets(node: Node) -> Iterator[int]:
    if isinstance(node, ops.Concat):
        yield sum(size for part in node.parts[:-1] if isinstance(size := part.shape[node.axis], int))
    if isinstance(node, ops.Narrow) and not has(node.shape[node.axis], LENGTH):
        yield from (bound - 1 for bound in (node.stop,) if isinstance(bound, int))
    for size in filter(is_symbolic, leaves(node.field_values)):
        yield from (int(number) for op in size.atoms(sympy.Min, sympy.Max) for number in op.atoms(sympy.Integer))
    if isinstance(node, ops.Narrow) and is_symbolic(node.start):
        yield resolve(node.start, {BATCH: 1, LENGTH: 0}) + 1


def tables_stay_regular(region: Region, seen: int, longest: int, invariance: LengthInvariance) -> bool:
    """Return whether the region's tables keep, up to the length `longest`, the pattern that they have at `seen`."""
    with suppress(Unsupported, RuntimeError, IndexError):  # A table is too large to compute, or does not reach so far.
        return all(_stays_regular(table, user, seen, longest, invariance) for table, user in region.tables)
    return False


def _stays_regular(table: Node, user: Node, seen: int, longest: int, invariance: LengthInvariance) -> bool:
    axes = axes_with(table.shape, LENGTH)
    if len(axes) == 1 and getattr(user, "indices", None) is table and works_along_length(user):
        return seen >= longest or _is_shift(table, axes[0], seen, longest)
    if not invariance(table):
        return False
    if seen >= longest or not axes or isinstance(before_layouts(table), Constant):
        return True
    if len(axes) == 2:
        return all(map(_follows_one_law, _by_distance(table, axes, longest)))
    values = compact(evaluate(table, {BATCH: 1, LENGTH: longest})).movedim(axes[0], 0)
    late = values[resolve(table.shape[axes[0]], {BATCH: 1, LENGTH: seen}) // 2 :]
    return len(axes) == 1 and bool((late == values[-1]).all()) and (len(late) > 1 or len(values) == 1)


def _is_shift(indices: Node, axis: int, seen: int, longest: int) -> bool:
    """Whether the indices pick what is a fixed, short way back, as those of a roll do past the start."""
    if indices.shape[axis] != LENGTH:
        return False
    values = evaluate(indices, {BATCH: 1, LENGTH: longest}).movedim(axis, -1)
    lags = (torch.arange(longest) - values)[..., seen // 2 :]
    is_steady = compact(reads_of(indices, longest, {}).last.movedim(axis, -1)[..., seen // 2 :] < END).all()
    return bool(is_steady and (lags == lags[..., :1]).all() and lags.abs().max() <= seen // 2)


def _by_distance(table: Node, axes: list[int], longest: int) -> Iterable[Tensor]:
    """Return a table of pairs by distance, for each side of its diagonal. Raise if it depends on more than that."""
    sizes = {BATCH: 1, LENGTH: longest}
    elements = resolve(product(table.shape), sizes)
    if elements > _MAX_ELEMENTS and all(table.shape[axis] == LENGTH for axis in axes):
        positions = ops.PositionIds((1, LENGTH))
        cut = Tables(positions, longest).cut(table, axes[1])
        if depends_on_distance_alone(cut, positions):
            rows = evaluate(cut, {BATCH: 1, LENGTH: 2, TOTAL: longest}, {positions: torch.tensor([[0, longest - 1]])})
            rows = rows[0].movedim(axes, (0, 1))
            return rows[0], rows[-1].flip(0)
    if elements <= _MAX_IRREGULAR:
        whole = evaluate(table, sizes).movedim(axes, (0, 1))
        if torch.allclose(whole[1:, 1:], whole[:-1, :-1], rtol=1e-6, atol=0, equal_nan=True):
            return whole[0], whole[:, 0]
    raise Unsupported(f"{table.location} does not depend on the distance alone")


def _follows_one_law(line: Tensor) -> bool:
    """Whether each column of [distances, ...] is constant, or changes by one amount or by one factor throughout."""
    if len(line) <= _NEAR:
        return True
    far = compact(line[_NEAR:]).double()
    columns = far.reshape(len(far), -1).T
    return all(map(_is_progression, columns))


def _is_progression(values: Tensor) -> bool:
    if torch.allclose(values, values[0], rtol=0, atol=0, equal_nan=True):
        return True
    indices = torch.arange(len(values), dtype=torch.float64)
    if torch.allclose(values, torch.lerp(values[0], values[-1], indices / indices[-1]), rtol=1e-5, atol=_NEGLIGIBLE):
        return True
    sizes = values.abs().nan_to_num(inf, inf)
    is_usual = (sizes > _NEGLIGIBLE) & (sizes < 1 / _NEGLIGIBLE)
    if not (count := int(is_usual.sum())) or sizes[0] < min(_SMALLEST, float(sizes.max())):
        return bool((sizes <= _NEGLIGIBLE).all() or (sizes >= 1 / _NEGLIGIBLE).all())
    last = max(count - 1, 1)
    expected = values[0] * (values[last] / values[0]) ** (indices / last)
    found, expected = (
        x.nan_to_num(inf, inf, -inf).clamp(-1 / _NEGLIGIBLE, 1 / _NEGLIGIBLE) for x in (values, expected)
    )
    return torch.allclose(found, expected, rtol=1e-4, atol=_NEGLIGIBLE)
