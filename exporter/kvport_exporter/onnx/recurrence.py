"""Lowers the operators that carry a value from each position to the next."""

from typing import Any

import torch
from onnx import helper

from kvport.format.manifest import State
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant, Expand, Matmul, Reshape, Unary
from kvport_exporter.ir.sizes import (
    BATCH,
    LENGTH,
    Shape,
    axes_with,
    is_multiple,
    product,
    quotient,
    resized,
    unbacked_symbols,
)
from kvport_exporter.ir.stateful import Argument, LinearAttention, RecurrentLayer, Result, RunningSum, Scan
from kvport_exporter.onnx.builder import END, MICROSOFT, Builder, onnx_type
from kvport_exporter.onnx.limits import AMPERE, TURING_SHARED_MEMORY
from kvport_exporter.onnx.registry import lower_as, lower_node, lowers
from kvport_exporter.onnx.windows import state_dtype


class _CarriedState:
    """Keeps a loop-carried value of any shape in a recurrent state, which has the batch first and starts as zeros."""

    def __init__(self, b: Builder, node: Node, initial: Node, dtype: torch.dtype) -> None:
        self._b, self._initial, self._dtype, self._stored = b, initial, dtype, state_dtype(b, dtype)
        shape, axes = initial.shape, axes_with(initial.shape, BATCH)
        self._axis = axes[0] if axes else 0
        self._split: Shape = resized(shape, axes[0], BATCH, quotient(shape[axes[0]], BATCH)) if axes else (1, *shape)
        own = resized(self._split, self._axis)
        if (
            len(axes) > 1
            or not all(isinstance(size, int) for size in own)
            or not all(is_multiple(shape[axis], BATCH) for axis in axes)
        ):
            raise Unsupported(
                f"{node.location} carries a value of shape {list(shape)}, which is not one for each sequence"
            )
        self._transposes = product(own[: self._axis]) > 1
        self._state: State = b.fixed_state(
            "recurrent", tuple(size for size in own if size != 1) or (1,), self._stored, node
        )

    def start(self, chunk: int = 1) -> str:
        """Return the value that a pass starts from: the initial one before position `chunk`, and then the state."""
        b, name = self._b, self._state.input
        if not _is_zeros(self._initial):
            is_new = b.op("Less", b.narrow("position_ids", 1, 0, 1), b.literal(chunk))
            is_new = b.reshape(is_new, (BATCH, *(1 for _ in self._state.shape)))
            name = b.op("Where", is_new, self._batch_first(b.value(self._initial, self._stored)), name)
        if self._transposes:
            name = b.reshape(name, (self._split[self._axis], *resized(self._split, self._axis)))
            name = b.op("Transpose", name, perm=sorted(range(len(self._split)), key=self._order.__getitem__))
        if self._transposes or self._initial.shape != (BATCH, *self._state.shape):
            name = b.reshape(name, self._initial.shape)
        return name if self._stored == self._dtype else b.cast(name, self._dtype)

    @property
    def output(self) -> str | None:
        """The state's output, if the loop's last value can be written to it as it is."""
        is_ready = (
            not self._transposes and self._stored == self._dtype and self._initial.shape == (BATCH, *self._state.shape)
        )
        return self._state.output if is_ready else None

    def finish(self, last: str) -> None:
        """Write the loop's last value to the state's output, unless it is that already."""
        if last != self._state.output:
            last = self._batch_first(last if self._stored == self._dtype else self._b.cast(last, self._stored))
            self._b.several("Identity", [last], [self._state.output])

    @property
    def _order(self) -> list[int]:
        return [self._axis, *(axis for axis in range(len(self._split)) if axis != self._axis)]

    def _batch_first(self, name: str) -> str:
        b = self._b
        name = b.op("Transpose", b.reshape(name, self._split), perm=self._order) if self._transposes else name
        return b.reshape(name, (BATCH, *self._state.shape))


def _is_zeros(node: Node) -> bool:
    node = node.x if isinstance(node, Expand) else node
    return isinstance(node, Constant) and not node.value.any()


@lowers(Scan)
def _scan(b: Builder, node: Scan) -> list[str]:
    pairs = list(zip(node.initial, node.states, strict=True))
    carried = [_CarriedState(b, node, initial, b.dtype(state)) for initial, state in pairs if node.carried]
    starts = [one.start(node.chunk) for one in carried] or [
        b.value(initial, b.dtype(state)) for initial, state in pairs
    ]
    sequences = [b.value(x, b.dtype(step)) for x, step in zip(node.sequences, node.slices, strict=True)]
    lasts = [one.output for one in carried] or [None] * len(pairs)
    outputs = [*lasts, *(None for _ in node.outputs)]
    names = b.several("Scan", [*starts, *sequences], outputs, body=_body(b, node), num_scan_inputs=len(sequences))
    for one, last in zip(carried, names, strict=False):
        one.finish(last)
    return names[len(pairs) :]


def _body(b: Builder, scan: Scan) -> Any:
    """Lower one loop iteration as a subgraph. Each of its outputs has to be made by a node of its own."""

    def declare(name: str, node: Node, dtype: torch.dtype) -> Any:
        return helper.make_tensor_value_info(
            name, onnx_type(dtype), [s if isinstance(s, int) else None for s in node.shape]
        )

    arguments, results = scan.states + scan.slices, scan.updates + scan.outputs
    types = [*map(b.dtype, scan.states), *(b.dtype(Result(scan, number)) for number in range(len(scan.outputs)))]
    b.names |= {argument: b.new_name("argument") for argument in arguments}
    for node in scan.body:
        if isinstance(node, Reshape | Expand) and not any(map(unbacked_symbols, node.to)):
            b.shape(node.to)  # Hoisted, so that no iteration computes it again.
    with b.body() as nodes:
        for node in scan.body:
            lower_node(b, node)
        names: list[str] = []
        for result, dtype in zip(results, types, strict=True):
            name = b.value(result, dtype)
            is_own = name not in names and any(name in made.output for made in nodes)
            names.append(name if is_own else b.several("Identity", [name], [None])[0])
    inputs = [declare(b.names[argument], argument, b.dtype(argument)) for argument in arguments]
    return helper.make_graph(nodes, b.new_name("body"), inputs, list(map(declare, names, results, types)))


@lowers(RunningSum)
def _running_sum(b: Builder, node: RunningSum) -> str:
    """Sum in float64. A float32 total is stored as two numbers, the second being what the first rounds away."""
    wide, kept = torch.float64 if node.dtype.is_floating_point else torch.int64, state_dtype(b, b.dtype(node))
    state = b.fixed_state("recurrent", (1 if kept == wide else 2, node.shape[2]), kept, node)
    before = state.input if kept == wide else b.op("ReduceSum", b.cast(state.input, wide), b.size(1))
    totals = b.op("Add", b.op("CumSum", b.value(node.x, wide), b.literal(1)), before)
    parts = [b.cast(last := b.narrow(totals, 1, -1, END), kept)]
    if kept != wide:
        rest = b.cast(b.op("Sub", last, b.cast(parts[0], wide)), kept)
        parts.append(b.op("Where", b.op("IsNaN", rest), b.literal(0.0, kept), rest))
    b.several("Concat", parts, [state.output], axis=1)
    return b.cast(totals, b.dtype(node))


_RECURRENT: dict[str, tuple[str, list[int], dict[str, Any]]] = {  # With ONNX's order of torch's gates.
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {}),
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
}


@lowers(RecurrentLayer)
def _recurrent_layer(b: Builder, node: RecurrentLayer) -> list[str]:
    (operator, gates, attributes), dtype = _RECURRENT[node.kind], b.dtype(node)
    if not all(isinstance(weight, Constant) for weight in node.weights):
        raise Unsupported(f"{node.location} has weights that change from pass to pass")
    ordered = [x.value.unflatten(0, (len(gates), -1))[gates].flatten(0, 1) for x in node.weights]  # type: ignore[attr-defined]
    tensors = b.once(node.weights, lambda: [Constant(one[None]) for one in (*ordered[:2], torch.cat(ordered[2:]))])
    stored = [b.cast(b.weight(x, torch.float16), dtype) if b.target.half else b.weight(x, dtype) for x in tensors]
    carried = [_CarriedState(b, node, initial, dtype) for initial in node.initial if node.carried]
    starts = [one.start() for one in carried] or [b.value(initial, dtype) for initial in node.initial]
    x, (length, batch, _) = b.value(node.x, dtype), node.x.shape
    may_be_empty = not all(size in (BATCH, LENGTH) or (isinstance(size, int) and size) for size in (length, batch))
    if may_be_empty:  # ONNX Runtime's kernels end the process on an empty input.
        x, *starts = (_never_empty(b, name) for name in (x, *starts))
    inputs = [x, *stored, "", *starts]
    every, *lasts = b.several(operator, inputs, [None] * (1 + len(starts)), hidden_size=node.shape[-1], **attributes)
    for one, last in zip(carried, lasts, strict=False):
        one.finish(last)
    hidden, cells = b.op("Squeeze", every, b.size(1)), lasts[1:]
    if may_be_empty:
        return [b.narrow(name, 1, 0, batch) for name in (b.narrow(hidden, 0, 0, length), *cells)]
    return [hidden, *cells]


def _never_empty(b: Builder, name: str) -> str:
    """Pad each empty axis of a tensor with three axes to a size of 1."""
    missing = b.op("Max", b.op("Sub", b.size(1), b.op("Shape", name)), b.size(0))
    return b.op("Pad", name, b.op("Concat", b.literal([0, 0, 0]), missing, axis=0))


@lowers(LinearAttention)
def _linear_attention(b: Builder, node: LinearAttention) -> str:
    key_width, value_width = node.key.shape[2] // node.key_heads, node.value.shape[2] // node.heads
    widest, limits = max(key_width, value_width), b.target.limits
    shared_memory = 4 * (key_width * value_width + key_width + widest)  # On CUDA: one head's state, and two vectors.
    fits = node.dtype == torch.float32 and widest <= limits.widest_linear_head and shared_memory <= limits.shared_memory
    if not (fits and b.target.has_kernel("LinearAttention")):
        return lower_as(b, _as_scan(node))
    if shared_memory > TURING_SHARED_MEMORY:
        b.require_cuda_capability(AMPERE)
    state = b.fixed_state("recurrent", (node.heads, key_width, value_width), torch.float32, node, in_place=True)
    q, k, v, decay, rate = (b.value(x) for x in (node.query, node.key, node.value, node.decay, node.rate))
    rule = "_".join(word for word, given in (("gated", decay), ("delta", rate)) if given) or "linear"
    settings = {"update_rule": rule, "q_num_heads": node.key_heads, "kv_num_heads": node.heads, "scale": node.scale}
    return b.several(
        "LinearAttention", [q, k, v, state.input, decay, rate], [None, state.output], MICROSOFT, **settings
    )[0]


def _as_scan(node: LinearAttention) -> Node:
    """Write linear attention as a loop over positions, with the update that `LinearAttention` documents."""
    batch, length, _ = node.shape
    slices: dict[Argument, Node] = {}

    def sliced(x: Node, heads: int, as_column: bool) -> Node:
        width = x.shape[2] // heads
        split = build.reshape(x, (batch, length, heads, 1, width))
        every = build.expand(split, (batch, length, heads, node.heads // heads, width))
        shape = (batch, node.heads, width, 1) if as_column else (batch, node.heads, 1, width)
        argument = Argument(f"slice {len(slices)}", shape, x.dtype)
        slices[argument] = build.reshape(build.move(every, 1, 0), (length, *shape))
        return argument

    q, k, v = (
        sliced(node.query, node.key_heads, False),
        sliced(node.key, node.key_heads, True),
        sliced(node.value, node.heads, False),
    )
    state = Argument("state", (batch, node.heads, k.shape[2], v.shape[3]), v.dtype)
    decayed = state if node.decay is None else build.mul(state, sliced(Unary("exp", node.decay), node.heads, True))
    if node.rate is not None:
        v = build.mul(build.sub(v, Matmul(build.reshape(k, q.shape), decayed)), sliced(node.rate, node.heads, True))
    update = build.add(decayed, build.mul(k, v))
    initial = build.full(state.shape, 0)
    scan = Scan(tuple(slices.values()), (initial,), tuple(slices), (state,), (update,), (Matmul(q, update),), True)
    return build.mul(build.reshape(build.move(Result(scan.at(node.origin), 0), 0, 1), node.shape), node.scale)
