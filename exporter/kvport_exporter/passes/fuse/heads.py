"""Tracing attention's queries, keys and values back to the columns that they were cut from, and their rotation.

Between a projection and the product, code only rearranges, scales and rotates channels. Feeding that part known
numbers shows which column reaches which channel of which head, however the code is written.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvport_exporter.ir import build, ops
from kvport_exporter.ir.build import TokenLayout
from kvport_exporter.ir.node import Node, region
from kvport_exporter.ir.packed import select_rows
from kvport_exporter.ir.sizes import BATCH, LENGTH, product
from kvport_exporter.passes.fuse.measure import agree, measure, noise

_ELEMENTS = 1 << 21


@dataclass(frozen=True, eq=False)
class Wiring:
    """At position t, channel j of head h is gain · (cos[t, j] · x[j] + sin[t, j] · x[partner[j]]).

    Here x[j] is column `columns[h, j]` of the sources.
    """

    columns: Tensor
    gain: float
    partner: Tensor
    """Its own number, for a channel that is not rotated."""

    @property
    def rotates(self) -> bool:
        return not torch.equal(self.partner, torch.arange(len(self.partner)))


class Operand:
    """[rows, heads, length, width], as a function of `sources`, whose channels side by side are the columns."""

    def __init__(self, node: Node, positions: Node, follow: bool = True) -> None:
        self.node = node
        self.steps, stops = region(node, _rearranges if follow else lambda _: False)
        self.sources = [stop for stop in stops if stop.dependent]
        self._positions = positions
        self._layouts = [TokenLayout(source.shape, node.shape[0]) for source in self.sources]
        self.widths = [product(layout.channels) for layout in self._layouts]

    def wiring(self, context: int) -> Wiring | None:
        """None if the steps do anything else."""
        width, channels = sum(self.widths), self.node.shape[3]
        numbers = torch.arange(1, width + 1).double()
        gains, numbered = self._run(torch.stack([torch.ones_like(numbers), numbers]), torch.zeros(2).long())
        columns = (numbered / gains).nan_to_num(0, 0, 0).round().long() - 1
        if columns.min() < 0 or columns.max() >= width:
            return None
        impulses = torch.zeros(channels, width).double().scatter_(1, columns.T, 1.0)
        responses = self._run(impulses, torch.full((channels,), context - 1))[:, 0].abs().fill_diagonal_(0)
        partner = torch.where(responses.amax(0) > 0, responses.argmax(0), torch.arange(channels))
        unrotated = (partner == torch.arange(channels)).nonzero().flatten()
        wiring = Wiring(columns, float(gains[0, unrotated[0] if len(unrotated) else 0]), partner)
        return wiring if self._explained_by(wiring, context) else None

    def turns(self, wiring: Wiring, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines [positions, width]."""
        leads = torch.arange(len(wiring.partner)) <= wiring.partner
        first, second = (
            self._response(wiring.columns[:, chosen], positions) / wiring.gain for chosen in (leads, ~leads)
        )
        return torch.where(leads, first, second), torch.where(leads, second, first)

    def _response(self, columns: Tensor, positions: Tensor) -> Tensor:
        row = torch.zeros(sum(self.widths)).double().index_fill_(0, columns.flatten(), 1.0)
        parts = positions.split(max(_ELEMENTS // len(row), 1))
        return torch.cat([self._run(row.expand(len(part), -1), part)[:, 0].clone() for part in parts])

    def _explained_by(self, wiring: Wiring, context: int) -> bool:
        if not torch.equal(wiring.partner[wiring.partner], torch.arange(len(wiring.partner))):
            return False
        positions = sample_positions(context)
        x = noise(len(positions), sum(self.widths))
        cos, sin = (table[:, None] for table in self.turns(wiring, positions))
        own, other = x[:, wiring.columns], x[:, wiring.columns[:, wiring.partner]]
        alone = wiring.partner == torch.arange(len(wiring.partner))
        # A rotation gives a pair one cosine and opposite sines, and leaves the other channels as they are.
        cos, sin = torch.where(alone, 1.0, cos[..., wiring.partner]), -sin[..., wiring.partner]
        return agree(self._run(x, positions), wiring.gain * (cos * own + sin * other))

    def _run(self, x: Tensor, positions: Tensor) -> Tensor:
        """From columns [positions, all] to channels [positions, heads, width]."""
        sizes = {BATCH: 1, LENGTH: len(positions)}
        given = {self._positions: positions[None]}
        for source, layout, part in zip(self.sources, self._layouts, x.split(self.widths, 1), strict=True):
            rows = Node(ops.ids, (), (layout.rows, LENGTH, part.shape[1]), source.dtype)
            given[source] = measure(layout.from_rows(rows), sizes, {rows: part[None]})
        return measure(self.node, sizes, given)[0].transpose(0, 1)

    def parts(self) -> list[tuple[Node, TokenLayout]]:
        return list(zip(self.sources, self._layouts, strict=True))


def sample_positions(context: int) -> Tensor:
    return torch.linspace(0, context - 1, 48).round().long()


def _rearranges(node: Node) -> bool:
    if not node.dependent or node.dtype != torch.float32 or not node.inputs:
        return False
    dependent = [source.dependent for source in node.inputs]
    if node.op in (torch.mul, torch.div):
        return dependent == [True, False] or (dependent == [False, True] and node.op is torch.mul)
    if node.op in (torch.add, torch.sub, ops.concat):
        return all(dependent)
    return (
        node.op in ops.LAYOUT
        or node.op in (ops.narrow, torch.neg)
        or (node.op is ops.take and node.args[2].is_constant)
    )


def one_projection(choices: list[tuple[Operand, Tensor]]) -> Node | None:
    """The chosen columns of the operands as one linear layer, if they all come from layers on one input."""
    layers = list(dict.fromkeys(source for operand, _ in choices for source in operand.sources))
    if any(layer.op is not ops.linear or layer.args[0] is not layers[0].args[0] for layer in layers):
        return None
    x = layers[0].args[0]
    layout = TokenLayout(x.shape, choices[0][0].node.shape[0])
    if product(layout.channels) != x.shape[-1]:
        return None
    numbers = dict(
        zip(
            layers,
            torch.arange(sum(layer.shape[-1] for layer in layers)).split([layer.shape[-1] for layer in layers]),
            strict=True,
        )
    )
    rows = torch.cat(
        [
            torch.cat([*(numbers[source] for source in operand.sources), torch.tensor([-1])])[columns]
            for operand, columns in choices
        ]
    )
    weight = select_rows([layer.args[1].value for layer in layers], rows)
    if weight is None:
        return None
    return build.linear(layout.to_rows(x), build.constant(weight), build.stacked_bias(layers, rows))


def select_columns(operand: Operand, columns: Tensor) -> Node:
    """As rows [batch, length, columns]. Column −1 is zeros."""
    if projection := one_projection([(operand, columns)]):
        return projection
    parts = [layout.to_rows(source) for source, layout in operand.parts()]
    if columns.min() < 0:
        parts.append(build.expand(build.constant(torch.zeros(())), (*parts[0].shape[:2], 1)))
    joined = build.concat(parts, 2)
    first = int(columns[0])
    if torch.equal(columns, first + torch.arange(len(columns))):
        return build.narrow(joined, 2, first, first + len(columns))
    return build.take(joined, 2, build.constant(columns))
