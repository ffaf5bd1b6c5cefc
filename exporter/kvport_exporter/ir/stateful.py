"""Declares the operators that carry state from one forward pass to the next.

In torch each one computes whole sequences from an empty cache. Its lowering to ONNX adds the state.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from kvport_exporter.ir.graph import postorder
from kvport_exporter.ir.node import Node, Values
from kvport_exporter.ir.ops import Constant, Typed
from kvport_exporter.ir.sizes import LENGTH, TOTAL, Shape, resized, resolve


class AppendToCache(Node):
    """Appends the new positions to a growing cache, such as the KV cache, and gives all positions so far."""

    x: Node
    axis: int
    role: Literal["key", "value", "input"]

    def infer(self) -> Typed:
        return resized(self.x.shape, self.axis, resolve(self.x.shape[self.axis], {LENGTH: TOTAL})), self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return value(self.x)


class PrependWindow(Node):
    """Gives [batch, length, channels] with the `count` positions before it in front. Those before the start are 0."""

    x: Node
    count: int

    def infer(self) -> Typed:
        return resized(self.x.shape, 1, self.x.shape[1] + self.count), self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return functional.pad(value(self.x), (0, 0, self.count, 0))


class CausalConv(Node):
    """A depthwise convolution over [batch, length, channels], with zeros before the start.

    The weight is [channels, 1, taps].
    """

    x: Node
    weight: Constant
    bias: Constant | None
    dilation: int

    @property
    def reach(self) -> int:
        """How many earlier positions an output reads."""
        return (self.weight.shape[2] - 1) * self.dilation

    def infer(self) -> Typed:
        return self.x.shape, self.x.dtype

    def compute(self, value: Values) -> Tensor:
        x, bias = functional.pad(value(self.x).mT, (self.reach, 0)), None if self.bias is None else value(self.bias)
        return functional.conv1d(x, value(self.weight), bias, dilation=self.dilation, groups=x.shape[1]).mT


class RunningSum(Node):
    """The cumulative sum along the length of [batch, length, channels], continued from the last forward pass."""

    x: Node

    def infer(self) -> Typed:
        return self.x.shape, self.x.dtype

    def compute(self, value: Values) -> Tensor:
        return value(self.x).cumsum(1, dtype=value.dtype(self.dtype))


class MultiOutput(Node):
    """An operator with several results, which `Result` picks from. Its own shape is that of the first."""

    @property
    def results(self) -> list[Typed]:
        """The shape and type of each result."""
        raise NotImplementedError

    def infer(self) -> Typed:
        return self.results[0]


class Result(Node):
    """One result of a `MultiOutput` node."""

    of: MultiOutput
    number: int

    def infer(self) -> Typed:
        return self.of.results[self.number]

    def compute(self, value: Values) -> Tensor:
        return value.stored(self.of)[self.number]


class RecurrentLayer(MultiOutput):
    """One RNN layer and direction over [length, batch, width]. It gives every hidden state, and an LSTM's last cell."""

    x: Node
    kind: Literal["lstm", "gru", "rnn_tanh", "rnn_relu"]
    weights: tuple[Node, ...]
    initial: tuple[Node, ...]
    """Each [1, batch, width]."""
    carried: bool = False
    """Whether a forward pass starts where the one before it ended."""

    @property
    def results(self) -> list[Typed]:
        hidden = (*self.x.shape[:2], self.initial[0].shape[2])
        return [(hidden, self.x.dtype), *((cell.shape, cell.dtype) for cell in self.initial[1:])]

    def compute(self, value: Values) -> list[Tensor]:
        initial, weights = ([value(node) for node in nodes] for nodes in (self.initial, self.weights))
        state = initial if self.kind == "lstm" else initial[0]
        hidden, _, *cell = getattr(torch, self.kind)(value(self.x), state, weights, True, 1, 0.0, False, False, False)
        return [hidden, *cell]


class Argument(Node):
    """An input of a scan's body: one slice of a sequence, or a loop-carried state."""

    name: str
    """Its own, among the scans that enclose one another."""
    sizes: Shape
    element: torch.dtype

    def infer(self) -> Typed:
        self.__dict__.update(data_dependent=True, unbound=frozenset([self]))
        return self.sizes, self.element


class Scan(MultiOutput):
    """A loop over the first axis of `sequences`. Its body is the nodes from the arguments to `updates` and `outputs`:

        states = initial
        for slices in zip(*sequences):
            yield outputs(slices, states)
            states = updates(slices, states)

    The body may use any node outside it. Passes see its nodes like any others, so its layers are fused and quantized.
    """

    sequences: tuple[Node, ...]
    initial: tuple[Node, ...]
    slices: tuple[Argument, ...]
    states: tuple[Argument, ...]
    updates: tuple[Node, ...]
    outputs: tuple[Node, ...]
    carried: bool = False
    """Whether a forward pass starts where the one before it ended."""
    chunk: int = 1
    """The positions of an iteration. Until a sequence has had so many, a forward pass starts from `initial`."""

    def infer(self) -> Typed:
        self.__dict__["unbound"] = self.unbound.difference(self.slices, self.states)
        self.__dict__["data_dependent"] = any(node.data_dependent for node in self.operands)
        return super().infer()

    @property
    def results(self) -> list[Typed]:
        return [((self.sequences[0].shape[0], *output.shape), output.dtype) for output in self.outputs]

    def in_body(self, node: Node) -> bool:
        """Return whether the node depends on an argument of this scan."""
        return not (node.unbound.isdisjoint(self.slices) and node.unbound.isdisjoint(self.states))

    @cached_property
    def _reached(self) -> list[Node]:
        return postorder(self.updates + self.outputs, lambda node: node.operands if self.in_body(node) else ())

    @property
    def body(self) -> list[Node]:
        """The nodes that are computed on each iteration, inputs first."""
        return [node for node in self._reached if self.in_body(node) and not isinstance(node, Argument)]

    @cached_property
    def operands(self) -> tuple[Node, ...]:
        return (*self.sequences, *self.initial, *(node for node in self._reached if not self.in_body(node)))

    def compute(self, value: Values) -> list[Tensor]:
        states, outputs = [value(node) for node in self.initial], []
        for slices in zip(*map(value, self.sequences), strict=False):
            arguments: dict[Node, Tensor] = dict(zip(self.slices + self.states, (*slices, *states), strict=True))
            results = value.body(self.updates + self.outputs, arguments)
            states = results[: len(states)]
            outputs.append(results[len(states) :])
        return [torch.stack(column) for column in zip(*outputs, strict=True)]


class LinearAttention(Node):
    """A matrix S [key width, value width] for each head, which every position decays, writes to and reads:

        S = exp(decay) · S
        S = S + key ⊗ value                          or, by the delta rule,  S + rate · key ⊗ (value − key S)
        output = scale · query S

    All are [batch, length, heads × width]. A decay is one for each head or each key channel, and a rate one for each
    head. Queries and keys may have fewer heads, each of which serves a run of the values' heads.
    """

    query: Node
    key: Node
    value: Node
    decay: Node | None
    rate: Node | None
    heads: int
    key_heads: int
    scale: float

    def infer(self) -> Typed:
        return self.value.shape, self.value.dtype

    def compute(self, value: Values) -> Tensor:
        q, k = (
            value(x).unflatten(2, (self.key_heads, -1)).repeat_interleave(self.heads // self.key_heads, 2)
            for x in (self.query, self.key)
        )
        decay, rate = (None if x is None else value(x).unflatten(2, (self.heads, -1)) for x in (self.decay, self.rate))
        return self.scale * linear_attention(
            q, k, value(self.value).unflatten(2, (self.heads, -1)), decay, rate
        ).flatten(2)


def linear_attention(q: Tensor, k: Tensor, v: Tensor, decay: Tensor | None, rate: Tensor | None) -> Tensor:
    """Compute `LinearAttention` position by position, on real tensors [batch, length, heads, width]."""
    state, outputs = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]), []
    for t in range(v.shape[1]):
        state = state if decay is None else state * decay[:, t, :, :, None].exp()
        written = (
            v[:, t, :, None] if rate is None else rate[:, t, :, None] * (v[:, t, :, None] - k[:, t, :, None] @ state)
        )
        state = torch.addcmul(state, k[:, t, :, :, None], written)
        outputs.append((q[:, t, :, None] @ state)[:, :, 0])
    return torch.stack(outputs, 1)


@dataclass(frozen=True)
class Weighting:
    """How products of queries and keys become the weights of a causal softmax."""

    scale: float
    softcap: float | None = None
    window: int | None = None
    """How many keys a query sees, its own among them."""

    def weights(
        self, products: Tensor, queries: Tensor, bias: Tensor | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        """Return the attention weights for the queries at these positions, from their products with all keys."""
        scores = (
            torch.tanh(products * (self.scale / self.softcap)) * self.softcap if self.softcap else products * self.scale
        )
        distance = queries[:, None] - torch.arange(scores.shape[-1])
        hidden = (distance < 0) | (distance >= (self.window or scores.shape[-1]))
        scores = (scores if bias is None else scores + bias).masked_fill(hidden, -torch.inf)
        return scores.softmax(-1) if sinks is None else with_sinks(scores, sinks)


def with_sinks(scores: Tensor, sinks: Tensor) -> Tensor:
    """Return the softmax of [..., heads, queries, keys] with an attention sink: one more score for each head."""
    return torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]


class Attention(Node):
    """Causal softmax attention, where each run of `heads / kv_heads` query heads shares its keys and values."""

    projections: tuple[Node, ...]
    """Each [batch, length, heads × width]: queries, keys and values apart, or packed in one."""
    rotary: tuple[Constant, ...]
    """Empty, or RoPE's cosines and sines [context, n], which rotate each channel i < n with channel i + n."""
    heads: int
    kv_heads: int
    width: int
    weighting: Weighting
    bias: Node | None = None
    """[batch, heads, length, total length], added to the scaled products."""
    sinks: Constant | None = None
    cache_scales: tuple[Constant, ...] = ()
    """For an 8-bit cache, the quantization scales of the keys and of the values, [1, kv_heads, 1, width]."""
    capacity: int | None = None
    """If given, the cache holds only so many positions, the window among them."""

    def infer(self) -> Typed:
        return (*self.projections[0].shape[:2], self.heads * self.width), self.projections[0].dtype

    def compute(self, value: Values) -> Tensor:
        split = torch.cat([value(x) for x in self.projections], -1).unflatten(-1, (-1, self.width)).transpose(1, 2)
        q, k, v = split.split([self.heads, self.kv_heads, self.kv_heads], 1)
        length = q.shape[2]
        if self.rotary:
            cos, sin = (value.stored(table)[:length] for table in self.rotary)
            q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        k, v = (x.repeat_interleave(self.heads // self.kv_heads, 1) for x in (k, v))
        bias, sinks = (None if node is None else value(node) for node in (self.bias, self.sinks))
        return (self.weighting.weights(q @ k.mT, torch.arange(length), bias, sinks) @ v).transpose(1, 2).flatten(2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b, rest = x.split([cos.shape[1], cos.shape[1], x.shape[-1] - 2 * cos.shape[1]], -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], -1)


def has_fixed_state(node: Node) -> bool:
    """Return whether the node carries a state whose size does not grow with the text."""
    if isinstance(node, Scan | RecurrentLayer):
        return node.carried
    return isinstance(node, PrependWindow | CausalConv | RunningSum | LinearAttention)
