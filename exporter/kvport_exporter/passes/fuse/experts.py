"""Fuses a router's choice, its experts and their weighted sum into one operator.

    for e, expert in enumerate(experts):
        tokens, ranks = where(chosen == e)                       →    out = Experts(x, chosen, shares, ...)
        out[tokens] += shares[tokens, ranks] · expert(x[tokens])

How the router chooses and weighs stays in the graph. The ops that dispatch tokens and combine the results may only
move, multiply and add, and may compare nothing but an expert's number. So they cannot cap or drop tokens past some
count, and random values that reach every expert at every rank show all that they do.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from math import inf

import torch
from torch import Tensor

from kvport_exporter.ir import build, ops
from kvport_exporter.ir.analysis.ranges import Ranges
from kvport_exporter.ir.evaluate import agree, measure, noise, prefill_sizes
from kvport_exporter.ir.graph import postorder, subgraph, substitute, users, walk_outside_bodies
from kvport_exporter.ir.layers import Activation, Experts, Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import (
    Binary,
    Constant,
    Layout,
    Narrow,
    before_layouts,
    is_top_choice,
    kind_of,
    scalar_value,
)
from kvport_exporter.ir.packed import Packed, select_rows
from kvport_exporter.ir.sizes import BATCH, LENGTH, has, product, resolve_shape, unbacked_symbols
from kvport_exporter.ir.stateful import Argument

_NONLINEAR = frozenset(["sigmoid", "silu", "gelu_tanh"])
_CLAMPS = frozenset(["minimum", "maximum", "relu"])
_MAGNITUDES = torch.tensor([1e-2, 0.3, 1, 1, 3, 10, 1e2, 1e4, 1e8, 1e16, 1e30, 1e38], dtype=torch.float64)
_MAX_NUMBERS = 4


@dataclass(frozen=True)
class Expert:
    """One expert: one or two layers on its input, an activation that the kernel has, and a second layer."""

    firsts: tuple[Linear, ...]
    rows: Tensor
    """Of the first layers' stacked weights, in the order in which `activation` wants them."""
    activation: Activation
    second: Linear


def read_expert(second: Linear) -> Expert | None:
    """Return the expert that ends in this layer, if the kernel can compute it."""
    nodes, stops = subgraph(second.x, _is_kernel_op)
    firsts = tuple(stop for stop in stops if isinstance(stop, Linear))
    numbers = {scalar_value(stop) for stop in stops if stop not in firsts}
    if len({first.x for first in firsts}) != 1 or None in numbers or len(numbers) > _MAX_NUMBERS:
        return None
    if sum(kind_of(op) in _NONLINEAR for op in nodes) > 1:
        return None
    counts = {count for node in nodes for size in node.shape for count in unbacked_symbols(size)}
    sizes = prefill_sizes(1, len(_MAGNITUDES)) | dict.fromkeys(counts, len(_MAGNITUDES))
    widths, leading = [first.shape[-1] for first in firsts], resolve_shape(firsts[0].shape[:-1], sizes)
    x = noise(*leading, sum(widths)).flatten(0, -2)
    x = x * _MAGNITUDES[torch.arange(len(x)) % len(_MAGNITUDES), None]
    given = {first: part.reshape(*leading, -1) for first, part in zip(firsts, x.split(widths, 1), strict=True)}
    found = measure(second.x, sizes, given).flatten(0, -2)  # type: ignore[arg-type]
    for rows, activation in _forms(sum(widths), second.x.shape[-1], [one for one in numbers if one is not None]):
        if agree(found, activation(x[:, rows])):
            return Expert(firsts, rows, activation, second)
    return None


def _is_kernel_op(node: Node) -> bool:
    """Whether the kernel has such an op: a product, a nonlinearity, a clamp, or the addition of a number."""
    adds_a_number = kind_of(node) == "add" and not all(x.data_dependent for x in node.inputs)
    return node.data_dependent and (kind_of(node) in ("mul", *_NONLINEAR) or adds_a_number or _moves_or_clamps(node))


def _moves_or_clamps(node: Node) -> bool:
    """Whether the node moves values, or clamps a layer's own output. Samples could miss any other clamp."""
    if isinstance(node, Layout) or (isinstance(node, Narrow) and isinstance(node.x.shape[node.axis], int)):
        return True
    if kind_of(node) not in _CLAMPS or (isinstance(node, Binary) and node.a.data_dependent == node.b.data_dependent):
        return False
    return all(isinstance(stop, Linear) or not stop.data_dependent for stop in _before_moves_and_clamps(node))


def _before_moves_and_clamps(node: Node) -> list[Node]:
    return subgraph(node, lambda op: isinstance(op, Layout | Narrow) or kind_of(op) in _CLAMPS)[1]


def _forms(outputs: int, hidden: int, numbers: list[float]) -> Iterator[tuple[Tensor, Activation]]:
    """Yield each activation that the kernel can make of the numbers that occur in the ops."""
    rows = torch.arange(outputs)
    if outputs == hidden:
        yield from ((rows, Activation(kind)) for kind in ("relu", "silu", "gelu_tanh"))
    elif outputs == 2 * hidden:
        pairs = rows.view(2, -1).T, rows.view(-1, 2)
        orders = [order.flatten() for pair in pairs for order in (pair, pair.flip(1))]
        limits = [inf, *(number for number in numbers if number > 0)]
        for limit, alpha, beta, order in itertools.product(limits, [1.0, *numbers], [0.0, *numbers], orders):
            yield order, Activation("swiglu", alpha, beta, limit)


ALIGNMENT = 16
"""QMoE's smallest block, which has to divide both of an expert's widths."""
_MOVES = (
    ops.Layout,
    ops.Take,
    ops.Gather,
    ops.GatherND,
    ops.ScatterND,
    ops.Scatter,
    ops.Concat,
    ops.ControlDependency,
    ops.Where,
)
_TRIES = 3


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts that was found in a graph."""

    output: Node
    x: Node
    chosen: Node
    shares: Node
    """[tokens, k], or [tokens, experts] if not `by_rank`."""
    by_rank: bool
    gain: float
    experts: list[Expert]

    @property
    def matrices(self) -> tuple[Constant, ...]:
        """The weights of all its experts."""
        return tuple(dict.fromkeys(layer.weight for one in self.experts for layer in (*one.firsts, one.second)))


def fuse_experts(logits: Node) -> Node:
    """Replace each mixture of experts that the kernel can compute by one `Experts` node."""
    fused = {mixture.output: node for mixture in find_mixtures(logits) if (node := _fused(mixture))}
    return substitute(logits, fused) if fused else logits


def find_mixtures(logits: Node) -> list[Mixture]:
    """Return the graph's mixtures of experts."""
    nodes = walk_outside_bodies(logits)
    if not any(map(is_top_choice, nodes)):
        return []
    alike: dict[Hashable, list[Expert]] = defaultdict(list)
    for node in nodes:
        if not isinstance(node, Linear) or any(size % ALIGNMENT for size in node.weight.shape):
            continue
        if (expert := read_expert(node)) and expert.firsts[0].x.shape[-1] == node.shape[-1]:
            alike[_unmoved(expert.firsts[0].x), node.weight.shape, expert.activation].append(expert)
    search = _Search(nodes, users(logits))
    return [mixture for experts in alike.values() if (mixture := search.mixture_of(experts))]


def _unmoved(x: Node) -> Node:
    """Return the tensor that an expert's tokens are picked from."""
    while (
        isinstance(x, ops.Layout | ops.Take | ops.Gather | ops.GatherND | ops.ControlDependency) and x.x.data_dependent
    ):
        x = x.x
    return x


class _Search:
    """Finds the ops that dispatch tokens to a set of experts, and combine their outputs."""

    def __init__(self, nodes: list[Node], used_by: dict[Node, list[Node]]) -> None:
        self._used_by = used_by
        self._places = {node: place for place, node in enumerate(nodes)}
        self._counts = {node.inputs[0].shape[-1] for node in nodes if is_top_choice(node)}
        self._routing: set[Node] = set()
        """What follows from a choice alone: masks, and lists of tokens."""
        for node in nodes:
            if is_top_choice(node) or (
                node.data_dependent and node.inputs and self._routing.issuperset(_dependent(node.inputs))
            ):
                self._routing.add(node)

    def mixture_of(self, experts: list[Expert]) -> Mixture | None:
        """Follow the experts' outputs to the first tensors that hold as many of them as a router chooses from."""
        x = _unmoved(experts[0].firsts[0].x)
        held: dict[Node, frozenset[int]] = {one.second: frozenset([index]) for index, one in enumerate(experts)}
        later = postorder(held, lambda node: [user for user in self._used_by.get(node, ()) if _is_linear(user)])
        tries, uses = _TRIES, Counter(map(_weights, experts))
        for node in sorted(self._places.keys() & later, key=self._places.__getitem__):
            held[node] = held.get(node, frozenset()).union(*(held.get(source, ()) for source in node.inputs))
            own = [experts[index] for index in sorted(held[node])]
            whole = node.shape[-1:] == x.shape[-1:] and product(node.shape) == product(x.shape)
            found = Counter(map(_weights, own)) if whole else Counter()
            if len(found) in self._counts - {1} and found.items() <= uses.items():
                tries -= 1
                if (mixture := self._explained(node, x, own, held.keys())) or not tries:
                    return mixture
        return None

    def _explained(self, output: Node, x: Node, experts: list[Expert], summing: Container[Node]) -> Mixture | None:
        """Return the mixture that ends at `output`, if only allowed ops dispatch and combine its tokens."""
        seconds = {expert.second for expert in experts}

        def inside(node: Node) -> bool:
            if node is x or node in seconds or is_top_choice(node) or not node.data_dependent:
                return False
            if node in self._routing:
                return self._dispatches(node)
            routed = (
                node in summing or any(map(unbacked_symbols, node.shape)) or not self._routing.isdisjoint(node.inputs)
            )
            return _is_linear(node) and (routed or not isinstance(node, ops.Binary))

        ends = [output, *(expert.firsts[0].x for expert in experts)]
        reached = postorder(ends, lambda node: node.operands if inside(node) else ())
        stops = [node for node in reached if not inside(node) and node is not x and node not in seconds]
        choices = [stop for stop in stops if is_top_choice(stop)]
        weights = [stop for stop in _dependent(stops) if stop not in choices]
        if len(choices) != 1 or len(weights) != 1 or not all(map(_is_uniform, set(stops) - {*choices, *weights})):
            return None
        (chosen,), (shares,) = choices, weights
        distinct = list({_weights(expert): expert for expert in experts}.values())
        tokens = {product(node.shape[:-1]) for node in (x, chosen, shares)}
        if tokens not in ({LENGTH}, {BATCH * LENGTH}) or chosen.inputs[0].shape != (*chosen.shape[:-1], len(distinct)):
            return None
        if shares.dtype != torch.float32 or not isinstance(chosen.shape[-1], int) or not Ranges()(shares).low >= 0:
            return None  # The kernel skips an expert whose share is not positive.
        ways = (True, chosen.shape[-1]), (False, len(distinct))
        guesses = [
            Mixture(output, x, chosen, shares, way, 1.0, distinct) for way, size in ways if size == shares.shape[-1]
        ]
        return next(filter(None, (_measured(guess, experts) for guess in guesses)), None)

    def _dispatches(self, node: Node) -> bool:
        """Whether an op from a choice to its masks and lists treats every token alike, however many there are."""
        if kind_of(node) == "eq":
            compared = _dependent(node.inputs)
            _, sources = subgraph(node, lambda op: op is node or isinstance(op, ops.Layout | ops.Narrow | ops.Cast))
            return len(compared) == 1 and all(map(is_top_choice, _dependent(sources)))
        if isinstance(node, ops.Binary):
            return node.kind == "gt" and scalar_value(node.b) == 0 and kind_of(_unmoved(node.a)) == "sum"
        return _is_linear(node) or isinstance(node, ops.NonZero | ops.Cast) or _along_channels(node, "amax")


def _dependent(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.data_dependent]


def _weights(expert: Expert) -> Hashable:
    """Return a key for the expert's weights, since a loop over ranks runs each expert several times."""
    layers = (*expert.firsts, expert.second)
    return tuple((layer.weight, layer.bias) for layer in layers), expert.rows.numpy().tobytes()


def _along_channels(node: Node, kind: str) -> bool:
    return isinstance(node, ops.AlongAxis) and kind_of(node) == kind and isinstance(node.x.shape[node.axis], int)


def _is_linear(node: Node) -> bool:
    """Whether the node is linear in each of its inputs that is no index or mask."""
    moves = isinstance(node, _MOVES) or (isinstance(node, ops.Narrow) and _along_channels(node, ""))
    return moves or kind_of(node) in ("add", "mul") or _along_channels(node, "sum")


def _is_uniform(table: Node) -> bool:
    """Whether the table is the same at every position."""
    return isinstance(before_layouts(table), Constant)


def _measured(guess: Mixture, uses: list[Expert]) -> Mixture | None:
    """Find the router's order of the experts, and the gain. Each expert is stood in for by a factor on each channel."""
    count, k, width = len(guess.experts), guess.chosen.shape[-1], guess.x.shape[-1]
    factors = noise(count, width, seed=1)
    numbers = {_weights(expert): number for number, expert in enumerate(guess.experts)}
    marks: dict[Node, Node] = {
        use.second: build.mul(
            build.reshape(use.firsts[0].x, use.second.shape), Constant(factors[numbers[_weights(use)]])
        )
        for use in uses
    }
    sources = guess.x, guess.chosen, guess.shares
    inputs = {
        node: ops.InputIds(node.shape) if node is guess.chosen else Argument("", node.shape, node.dtype)
        for node in sources
    }
    probe = substitute(guess.output, {**marks, **inputs})
    batch = 2 if has(product(guess.x.shape), BATCH) else 1

    def run(*values: Tensor) -> Tensor:
        sizes = prefill_sizes(batch, len(values[0]) // batch)
        shaped = (value.reshape(resolve_shape(node.shape, sizes)) for node, value in zip(sources, values, strict=True))
        return measure(probe, sizes, dict(zip(inputs.values(), shaped, strict=True))).reshape(-1, width)

    # In these first tokens every expert has every rank, and only the first rank has a share.
    cycled = (torch.arange(2 * count)[:, None] + torch.arange(k)) % count
    only_first = torch.eye(guess.shares.shape[-1]).double()[0 * cycled[:, 0] if guess.by_rank else cycled[:, 0]]
    responses = run(torch.ones(2 * count, width).double(), cycled, only_first)[:count]
    order = (responses @ (factors / factors.norm(dim=1, keepdim=True)).T).argmax(1)
    gain = float(responses[0] @ factors[order[0]] / factors[order[0]].square().sum())
    chosen = torch.cat([cycled, noise(2 * count, count, seed=2).argsort(1)[:, :k]])
    x, shares = noise(len(chosen), width, seed=3), noise(len(chosen), guess.shares.shape[-1], seed=4).abs()
    used = shares if guess.by_rank else shares.gather(1, chosen)
    mixed = torch.zeros(len(chosen), count).double().scatter(1, chosen, used) @ factors[order]
    if not (gain > 0 and agree(run(x, chosen, shares), gain * x * mixed)):
        return None
    return replace(guess, gain=gain, experts=[guess.experts[number] for number in order])


def _fused(mixture: Mixture) -> Node | None:
    """Build the `Experts` node. Return None for weights that arrived packed in a way that the kernel does not take."""
    experts, tokens = mixture.experts, product(mixture.x.shape[:-1])
    matrices = [matrix.value for matrix in mixture.matrices]
    packed = [matrix for matrix in matrices if isinstance(matrix, Packed)]
    if packed and (len(packed) < len(matrices) or len({(one.bits, one.block) for one in packed}) > 1):
        return None
    if any(one.exact_activations or one.width % one.block for one in packed):
        return None
    firsts, seconds = [layer for one in experts for layer in one.firsts], [one.second for one in experts]
    first_rows = torch.cat([one.rows + number * len(one.rows) for number, one in enumerate(experts)])
    layers = []
    for group, rows in ((firsts, first_rows), (seconds, torch.arange(len(experts) * mixture.x.shape[-1]))):
        layers += [
            Constant(select_rows([layer.weight.value for layer in group], rows)),
            build.stacked_bias(group, rows),
        ]
    x, chosen, shares = (
        build.reshape(node, (tokens, node.shape[-1])) for node in (mixture.x, mixture.chosen, mixture.shares)
    )
    shares = shares if mixture.by_rank else ops.Gather(shares, 1, chosen)
    shares = shares if abs(mixture.gain - 1) < 1e-9 else build.mul(shares, mixture.gain)
    fused = Experts(x, chosen, shares, *layers, experts[0].activation)  # type: ignore[arg-type, call-arg]
    return build.reshape(fused.at(mixture.output.origin), mixture.output.shape)
