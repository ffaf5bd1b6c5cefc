"""Primitives that need only standard ONNX operators."""

from collections.abc import Callable
from typing import Any

import torch

from kvport_exporter.ir import ops
from kvport_exporter.ir.node import Node, Op
from kvport_exporter.onnx.builder import MICROSOFT, Builder

Lowering = Callable[..., str]
"""Takes the builder, the node and the node's arguments, and gives the name of the result."""
LOWERINGS: dict[Op, Lowering] = {}


def lowers(*primitives: Op) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(primitives, function))
        return function

    return register


_SAME_NAME = "Add Sub Mul Div Neg Abs Sign Exp Log Sqrt Reciprocal Sin Cos Tan Atan Tanh Sigmoid Erf Relu"
_DIRECT: dict[Op, str] = {
    **{getattr(torch, name.lower()): name for name in _SAME_NAME.split()},
    torch.maximum: "Max",
    torch.minimum: "Min",
    torch.logical_and: "And",
    torch.logical_or: "Or",
    torch.logical_xor: "Xor",
    torch.logical_not: "Not",
    ops.matmul: "MatMul",
    ops.gelu: "Gelu",
}
_TESTS: dict[Op, str] = {
    torch.eq: "Equal",
    torch.lt: "Less",
    torch.le: "LessOrEqual",
    torch.gt: "Greater",
    torch.ge: "GreaterOrEqual",
    torch.isnan: "IsNaN",
    torch.isinf: "IsInf",
}
_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "prod": "ReduceProd", "amax": "ReduceMax", "amin": "ReduceMin"}
_WIDENED = {torch.bfloat16: torch.float32, torch.uint8: torch.int32, torch.int8: torch.int32, torch.int16: torch.int32}
"""Types for which ONNX Runtime has few kernels, and the type to compute in."""


def _computed(b: Builder, node: Node, compute: Callable[[torch.dtype], str], **wider: torch.dtype) -> str:
    dtype = wider.get(str(node.dtype).removeprefix("torch.")) or _WIDENED.get(node.dtype, node.dtype)
    return compute(dtype) if dtype == node.dtype else b.cast(compute(dtype), node.dtype)


@lowers(*_DIRECT)
def _direct(b: Builder, node: Node, *args: Node) -> str:
    wider = {"float64": torch.float32} if node.op in (torch.erf, torch.tan, torch.atan, ops.gelu) else {}
    return _computed(b, node, lambda dtype: b.op(_DIRECT[node.op], *(b.value(arg, dtype) for arg in args)), **wider)


@lowers(*_TESTS)
def _test(b: Builder, node: Node, *args: Node) -> str:
    dtype = torch.promote_types(args[0].dtype, args[-1].dtype)
    dtype = torch.int32 if dtype == torch.bool else _WIDENED.get(dtype, dtype)
    return b.op(_TESTS[node.op], *(b.value(arg, dtype) for arg in args))


@lowers(torch.round, torch.floor, torch.ceil)
def _rounding(b: Builder, node: Node, x: Node) -> str:
    if not node.dtype.is_floating_point:
        return b.value(x)
    return _computed(b, node, lambda dtype: b.op(node.op.__name__.title(), b.value(x, dtype)))


@lowers(torch.pow)
def _pow(b: Builder, node: Node, x: Node, power: Node) -> str:
    if power.is_constant and power.rank == 0 and power.value == 2:
        return _computed(b, node, lambda dtype: b.op("Mul", b.value(x, dtype), b.value(x, dtype)))
    return _computed(b, node, lambda dtype: b.op("Pow", b.value(x, dtype), b.value(power, dtype)))


@lowers(torch.fmod, torch.remainder, torch.floor_divide)
def _division(b: Builder, node: Node, x: Node, y: Node) -> str:
    def compute(dtype: torch.dtype) -> str:
        a, d = b.value(x, dtype), b.value(y, dtype)
        if node.op is torch.fmod:
            return b.op("Mod", a, d, fmod=1)
        if dtype.is_floating_point:
            whole = b.op("Floor", b.op("Div", a, d))
            return whole if node.op is torch.floor_divide else b.op("Sub", a, b.op("Mul", whole, d))
        rest = b.op("Mod", a, d)
        return rest if node.op is torch.remainder else b.op("Div", b.op("Sub", a, rest), d)

    return _computed(b, node, compute)


@lowers(torch.where)
def _where(b: Builder, node: Node, condition: Node, x: Node, y: Node) -> str:
    return _computed(
        b, node, lambda dtype: b.op("Where", b.value(condition), b.value(x, dtype), b.value(y, dtype)), bool=torch.int32
    )


@lowers(ops.gelu_tanh)
def _gelu_tanh(b: Builder, node: Node, x: Node) -> str:
    if b.target.standard_ops:
        return b.op("Gelu", b.value(x, node.dtype), approximate="tanh")
    return b.op("FastGelu", b.value(x, node.dtype), domain=MICROSOFT)


@lowers(ops.silu)
def _silu(b: Builder, node: Node, x: Node) -> str:
    name = b.value(x, node.dtype)
    if b.target.standard_ops:
        return b.op("Mul", name, b.op("Sigmoid", name))
    return b.op("QuickGelu", name, alpha=1.0, domain=MICROSOFT)


@lowers(ops.cast)
def _cast(b: Builder, node: Node, x: Node, _: torch.dtype) -> str:
    return b.value(x, node.dtype)


@lowers(ops.scalar)
def _scalar(b: Builder, node: Node, value: Any, _: torch.dtype) -> str:
    return b.cast(b.scalar(value, torch.float64 if node.dtype.is_floating_point else torch.int64), node.dtype)


@lowers(ops.arange)
def _arange(b: Builder, node: Node, count: Any) -> str:
    return b.op("Range", b.literal(0), b.scalar(count), b.literal(1))


@lowers(ops.reshape)
def _reshape(b: Builder, node: Node, x: Node, shape: tuple) -> str:
    unknown = [size for size in shape if getattr(size, "is_Symbol", False) and size not in b.symbols]
    return b.reshape(b.value(x, node.dtype), tuple(-1 if [size] == unknown else size for size in shape))


@lowers(ops.permute)
def _permute(b: Builder, node: Node, x: Node, order: tuple[int, ...]) -> str:
    return b.op("Transpose", b.value(x, node.dtype), perm=list(order))


@lowers(ops.expand)
def _expand(b: Builder, node: Node, x: Node, shape: tuple) -> str:
    return _computed(b, node, lambda dtype: b.op("Expand", b.value(x, dtype), b.shape(shape)))


@lowers(ops.narrow)
def _narrow(b: Builder, node: Node, x: Node, *bounds: Any) -> str:
    return b.narrow(b.value(x, node.dtype), *bounds)


@lowers(ops.keep_last)
def _keep_last(b: Builder, node: Node, x: Node, _: Any) -> str:
    return b.op("Slice", b.value(x, node.dtype), b.op("Neg", "logits_to_keep"), b.size(1 << 62), b.size(1))


@lowers(ops.concat)
def _concat(b: Builder, node: Node, parts: tuple[Node, ...], axis: int) -> str:
    return b.op("Concat", *(b.value(part, node.dtype) for part in parts), axis=axis)


@lowers(ops.gather)
def _gather(b: Builder, node: Node, x: Node, axis: int, index: Node) -> str:
    return b.op("GatherElements", b.value(x, node.dtype), b.value(index), axis=axis)


@lowers(ops.scatter)
def _scatter(b: Builder, node: Node, x: Node, axis: int, index: Node, values: Node, accumulate: bool) -> str:
    def compute(dtype: torch.dtype) -> str:
        inputs = b.value(x, dtype), b.value(index), b.value(values, dtype)
        return b.op("ScatterElements", *inputs, axis=axis, reduction="add" if accumulate else "none")

    return _computed(b, node, compute, float16=torch.float32)


@lowers(ops.lookup)
def _lookup(b: Builder, node: Node, x: Node, index: Node) -> str:
    return b.op("GatherND", b.value(x, node.dtype), b.value(index))


@lowers(ops.put)
def _put(b: Builder, node: Node, x: Node, index: Node, values: Node) -> str:
    return b.op("ScatterND", b.value(x, node.dtype), b.value(index), b.value(values, node.dtype))


@lowers(ops.nonzero)
def _nonzero(b: Builder, node: Node, x: Node) -> str:
    return b.op("Transpose", b.op("NonZero", b.value(x, torch.bool)), perm=[1, 0])


@lowers(ops.reduce)
def _reduce(b: Builder, node: Node, x: Node, axis: int, kind: str) -> str:
    if kind in _REDUCTIONS:
        return _computed(b, node, lambda dtype: b.op(_REDUCTIONS[kind], b.value(x, dtype), b.size(axis)))
    return b.op(
        "ArgMax" if kind == "argmax" else "ArgMin",
        b.value(x, None if x.dtype.is_floating_point else torch.int32),
        axis=axis,
    )


@lowers(ops.softmax)
def _softmax(b: Builder, node: Node, x: Node, axis: int) -> str:
    return _computed(b, node, lambda dtype: b.op("Softmax", b.value(x, dtype), axis=axis))


@lowers(ops.cumsum)
def _cumsum(b: Builder, node: Node, x: Node, axis: int) -> str:
    return _computed(b, node, lambda dtype: b.op("CumSum", b.value(x, dtype), b.literal(axis)), float16=torch.float32)


@lowers(ops.top_indices)
def _top_indices(b: Builder, node: Node, x: Node, axis: int, count: Any, largest: bool) -> str:
    inputs = b.value(x, _WIDENED.get(x.dtype)), b.size(count)
    return b.several("TopK", inputs, [None, None], axis=axis, largest=int(largest))[1]


@lowers(ops.conv)
def _conv(
    b: Builder, node: Node, x: Node, weight: Node, stride: tuple, padding: tuple, dilation: tuple, groups: int
) -> str:
    inputs = b.value(x, node.dtype), b.value(weight, node.dtype)
    return b.op("Conv", *inputs, strides=stride, pads=padding * 2, dilations=dilation, group=groups)


_RECURRENT: dict[str, tuple[str, list[int], dict[str, Any]]] = {  # With ONNX's order of torch's gates.
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {}),
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
}


@lowers(ops.recurrent)
def _recurrent(b: Builder, node: Node, x: Node, kind: str, weights: tuple, initial: tuple, output: int) -> str:
    operator, gates, attributes = _RECURRENT[kind]
    ordered = [weight.value.unflatten(0, (len(gates), -1))[gates].flatten(0, 1).to(node.dtype) for weight in weights]
    tensors = [*ordered[:2], torch.cat(ordered[2:])]
    stored = [b.stored((weights, index), one.nbytes, one[None].clone) for index, one in enumerate(tensors)]
    inputs = [b.value(x, node.dtype), *stored, "", *(b.value(state, node.dtype) for state in initial)]
    results = b.several(operator, inputs, [None] * (output + 1), hidden_size=node.shape[-1], **attributes)
    return results[output] if output else b.op("Squeeze", results[0], b.size(1))
