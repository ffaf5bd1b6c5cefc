"""Traces attention's queries, keys and values back to the columns of their projections, and finds their RoPE.

Between a projection and the product, code only rearranges, scales and rotates channels. Feeding that part known
numbers shows which column reaches which channel of which head, however the code is written:

    q = rotate(linear(x)[..., :64].view(B, T, 4, 16).transpose(1, 2)) / 4
    columns[h, j] = 16 h + j,   gain = 1 / 4,   partner[j] = (j + 8) % 16,   and a table of cosines and sines
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvport_exporter.ir import build
from kvport_exporter.ir.evaluate import agree, measure, noise
from kvport_exporter.ir.graph import subgraph
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Concat, Constant, Layout, Narrow, Take, kind_of
from kvport_exporter.ir.packed import select_rows
from kvport_exporter.ir.sizes import BATCH, LENGTH, SPAN, axes_with
from kvport_exporter.ir.stateful import Argument
from kvport_exporter.ir.token_layout import TokenLayout

_ELEMENTS = 1 << 21


@dataclass(frozen=True, eq=False)
class Wiring:
    """How an operand comes from the columns of its sources.

    At position t, channel j of head h is gain · (cos[t, j] · x[j] + sin[t, j] · x[partner[j]]), where x[j] is column
    `columns[h, j]`.
    """

    columns: Tensor
    gain: float
    partner: Tensor
    """The channel that each is rotated with, or its own number if it is not rotated."""

    @property
    def rotates(self) -> bool:
        """Whether any channel is paired with another, as RoPE pairs them."""
        return not torch.equal(self.partner, torch.arange(len(self.partner)))


class Operand:
    """Queries, keys or values [batch, heads, length, width], as a function of the concatenated columns of `sources`."""

    def __init__(self, node: Node, positions: Node, follow: bool = True) -> None:
        self.node = node
        self.nodes, stops = subgraph(node, _rearranges if follow else lambda _: False)
        self.sources = [stop for stop in stops if stop.data_dependent]
        self._positions = positions
        self._layouts = [TokenLayout(source.shape, node.shape[0]) for source in self.sources]
        self.widths = [layout.width for layout in self._layouts]

    def wiring(self, context: int) -> Wiring | None:
        """Measure the wiring, and check it at every position. Return None if the ops do anything else."""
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

    def rope_tables(self, wiring: Wiring, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the RoPE cosines and sines [positions, width] at these positions."""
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
        has_tables = any(not x.data_dependent and not isinstance(x, Constant) for op in self.nodes for x in op.inputs)
        every = torch.arange(context if has_tables else 1)
        return all(self._explained_at(wiring, part) for part in every.split(max(_ELEMENTS // sum(self.widths), 1)))

    def _explained_at(self, wiring: Wiring, positions: Tensor) -> bool:
        x = noise(sum(self.widths)).expand(len(positions), -1)
        cos, sin = (table[:, None] for table in self.rope_tables(wiring, positions))
        own, other = x[0, wiring.columns], x[0, wiring.columns[:, wiring.partner]]
        alone = wiring.partner == torch.arange(len(wiring.partner))
        # A rotation gives a pair one cosine and opposite sines, and leaves the other channels as they are.
        cos, sin = torch.where(alone, 1.0, cos[..., wiring.partner]), -sin[..., wiring.partner]
        return agree(self._run(x, positions), wiring.gain * (cos * own + sin * other))

    def _run(self, x: Tensor, positions: Tensor) -> Tensor:
        """Run the ops, from columns [positions, all] to channels [positions, heads, width]."""
        sizes = {BATCH: 1, LENGTH: len(positions)}
        given = {self._positions: positions[None]}
        for source, layout, part in zip(self.sources, self._layouts, x.split(self.widths, 1), strict=True):
            tokens = Argument("tokens", (layout.batch, LENGTH, part.shape[1]), source.dtype)
            given[source] = measure(layout.from_tokens(tokens), sizes, {tokens: part[None]})
        return measure(self.node, sizes, given)[0].transpose(0, 1)

    def parts(self) -> list[tuple[Node, TokenLayout]]:
        """Return each source with its layout."""
        return list(zip(self.sources, self._layouts, strict=True))


def _rearranges(node: Node) -> bool:
    """Whether the node is linear in its data-dependent inputs, and works within one token."""
    if not node.data_dependent or node.dtype != torch.float32 or any(axes_with(x.shape, SPAN) for x in node.inputs):
        return False
    dependent = [source.data_dependent for source in node.inputs]
    if kind_of(node) in ("mul", "div"):
        return dependent == [True, False] or (dependent == [False, True] and kind_of(node) == "mul")
    if kind_of(node) in ("add", "sub") or isinstance(node, Concat):
        return all(dependent)
    picks = isinstance(node, Take) and isinstance(node.indices, Constant)
    return isinstance(node, Layout | Narrow) or kind_of(node) == "neg" or picks


def one_projection(choices: list[tuple[Operand, Tensor]]) -> Node | None:
    """Return the chosen columns of the operands as one linear layer, if they all come from layers on one input."""
    sources = dict.fromkeys(source for operand, _ in choices for source in operand.sources)
    layers = [source for source in sources if isinstance(source, Linear)]
    if len(layers) < len(sources) or len({layer.x for layer in layers}) > 1:
        return None
    x = layers[0].x
    layout = TokenLayout(x.shape, choices[0][0].node.shape[0])
    if layout.width != x.shape[-1]:
        return None
    numbers: dict[Node, Tensor] = dict(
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
    weight = select_rows([layer.weight.value for layer in layers], rows)
    if weight is None:
        return None
    return Linear(layout.to_tokens(x), Constant(weight), build.stacked_bias(layers, rows))


def select_columns(operand: Operand, columns: Tensor) -> Node:
    """Return the chosen columns of the operand as [batch, length, columns]. Column −1 is zeros."""
    if projection := one_projection([(operand, columns)]):
        return projection
    parts = [layout.to_tokens(source) for source, layout in operand.parts()]
    if columns.min() < 0:
        parts.append(build.full((*parts[0].shape[:2], 1), 0))
    joined = build.concat(parts, 2)
    first = int(columns[0])
    if torch.equal(columns, first + torch.arange(len(columns))):
        return build.narrow(joined, 2, first, first + len(columns))
    return Take(joined, 2, Constant(columns))
