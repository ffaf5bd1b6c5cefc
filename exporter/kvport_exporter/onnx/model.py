"""Lowering a whole graph, with the signature that other runtimes expect."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor

from kvport.format.manifest import PackedMatrix, State
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import ops
from kvport_exporter.ir.node import Node, walk
from kvport_exporter.ir.sizes import BATCH, LENGTH, TOTAL, is_symbolic
from kvport_exporter.onnx import attention, layers  # noqa: F401
from kvport_exporter.onnx.basic import LOWERINGS
from kvport_exporter.onnx.builder import MICROSOFT, Builder, Target

OPSET, IR_VERSION = 21, 10
_INPUTS = {ops.ids: "input_ids", ops.positions: "position_ids"}


@dataclass(frozen=True)
class Lowered:
    model: onnx.ModelProto
    """Without the initializers below."""
    initializers: dict[str, Callable[[], Tensor]]
    sizes: dict[str, int]
    states: list[State]
    packed: dict[str, PackedMatrix]

    @property
    def operators(self) -> list[str]:
        return sorted({node.op_type for node in self.model.graph.node})


def can_lower(node: Node) -> bool:
    return (node.op in LOWERINGS or node.op in _INPUTS or node.is_constant) and not node.dtype.is_complex


def lower(logits: Node, cached: bool, target: Target) -> Lowered:
    nodes = walk(logits)
    b = Builder(target)
    b.matrices = {node.args[1] for node in nodes if node.op is ops.linear}
    b.symbols = {
        BATCH: partial(b.dimension, "input_ids", 0),
        LENGTH: partial(b.dimension, "input_ids", 1),
        TOTAL: partial(b.dimension, "attention_mask", 1),
    }
    norms = [node for node in nodes if node.op is ops.norm and layers.adds_residual(node)]
    norm_of = {} if target.standard_ops else {norm.args[0]: norm for norm in norms}
    for node in nodes:
        if not can_lower(node):
            raise Unsupported(f"{node.origin or node.op.__name__} has no ONNX operator")
        if node.op in _INPUTS:
            b.names[node] = _INPUTS[node.op]
        elif node in norm_of:
            b.names[node] = layers.lower_residual_norm(b, norm_of[node])
        elif not node.is_constant:
            b.names[node] = LOWERINGS[node.op](b, node, *node.args)
        for axis, size in enumerate(node.shape):
            if is_symbolic(size) and size.is_Symbol:
                b.symbols.setdefault(size, partial(b.dimension, b.names[node], axis))
    scores = b.value(logits, torch.float32)
    if target.vocabulary:
        pads, floor = b.literal([0, 0, 0, 0, 0, 1]), b.literal(torch.finfo(torch.float32).min, torch.float32)
        scores = b.op("Pad", b.narrow(scores, 2, 0, target.vocabulary), pads, floor)
    _name_output(b, scores)
    packed = {
        name: PackedMatrix(bits=node.value.bits, block=node.value.block, rows=node.shape[0], columns=node.shape[1])
        for node, name in b.packed.items()
    }
    return Lowered(_model(b, logits, cached), b.initializers, b.sizes, b.states, packed)


def _name_output(b: Builder, name: str) -> None:
    last = b.nodes[-1]
    if last.output[0] == name:
        last.output[0] = "logits"
    else:
        b.several("Identity", [name], ["logits"])


def _model(b: Builder, logits: Node, cached: bool) -> onnx.ModelProto:
    def declare(name: str, kind: int, *shape: object) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(
            name, kind, [size if isinstance(size, int) else str(size) for size in shape]
        )

    width = b.target.vocabulary + 1 if b.target.vocabulary else logits.shape[2]
    inputs = [declare("input_ids", TensorProto.INT64, BATCH, LENGTH)]
    outputs = [declare("logits", TensorProto.FLOAT, BATCH, logits.shape[1], width)]
    if cached:
        inputs += [
            declare("attention_mask", TensorProto.INT64, BATCH, TOTAL),
            declare("position_ids", TensorProto.INT64, BATCH, LENGTH),
        ]
    for state in b.states:
        kind = TensorProto.FLOAT16 if state.dtype == "float16" else TensorProto.FLOAT
        inputs.append(declare(state.input, kind, BATCH, state.heads, "past_sequence_length", state.width))
        outputs.append(declare(state.output, kind, BATCH, state.heads, "present_sequence_length", state.width))
    inputs.append(declare("logits_to_keep", TensorProto.INT64, 1))
    keep_all = helper.make_tensor("logits_to_keep", TensorProto.INT64, [1], [0])
    opsets = [helper.make_opsetid("", OPSET)] + [helper.make_opsetid(MICROSOFT, 1)] * (not b.target.standard_ops)
    graph = helper.make_graph(b.nodes, "kvport", inputs, outputs, [keep_all])
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="kvport")
