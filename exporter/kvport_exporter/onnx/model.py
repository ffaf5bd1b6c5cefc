"""Lowers a whole graph, with the signature that other runtimes expect."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor

from kvport.format.logits_to_keep import LOGITS_TO_KEEP
from kvport.format.manifest import PackedMatrix, State
from kvport.kernels import DOMAIN
from kvport_exporter.ir.graph import walk, walk_outside_bodies
from kvport_exporter.ir.layers import Linear, Norm
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Cast, Cumsum
from kvport_exporter.ir.sizes import BATCH, LENGTH, SPAN, TOTAL
from kvport_exporter.ir.stateful import LinearAttention, RecurrentLayer, RunningSum, Scan
from kvport_exporter.onnx import attention, basic, experts, kernel_bodies, layers, recurrence, windows  # noqa: F401
from kvport_exporter.onnx.builder import MICROSOFT, Builder, Target, onnx_type
from kvport_exporter.onnx.fitting import with_fitted_weights
from kvport_exporter.onnx.folder import fit_logits
from kvport_exporter.onnx.invariance import is_batch_invariant
from kvport_exporter.onnx.registry import lower_node
from kvport_exporter.onnx.swiglu import with_swiglu

OPSET, IR_VERSION = 21, 10


@dataclass(frozen=True)
class Lowered:
    """An ONNX model whose weights are yet to be made, and what lowering found out for the manifest."""

    model: onnx.ModelProto
    """Without the initializers below."""
    initializers: dict[str, Callable[[], Tensor]]
    sizes: dict[str, int]
    states: list[State]
    packed: dict[str, PackedMatrix]
    cuda_capability: int
    batch_invariant: bool

    @property
    def declares_logits_to_keep(self) -> bool:
        """If not, the writer defines it as a constant."""
        return any(port.name == LOGITS_TO_KEEP for port in self.model.graph.input)

    @property
    def nodes(self) -> list[onnx.NodeProto]:
        """All nodes, with those of subgraphs and of local functions."""
        return [node for owner in (self.model.graph, *self.model.functions) for node in _with_bodies(owner.node)]

    @property
    def operators(self) -> list[str]:
        """The names of the operators in use, sorted."""
        return sorted({node.op_type for node in self.nodes})


def _with_bodies(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_bodies(attribute.g.node)


def lower(logits: Node, cached: bool, target: Target) -> Lowered:
    """Lower the graph that ends in `logits`. A `cached` one also takes a mask, positions and its states."""
    logits = with_fitted_weights(logits, target.limits)
    if target.is_plain_cpu:
        logits = with_swiglu(logits)
    nodes = walk_outside_bodies(logits)
    b = Builder(target)
    b.matrices = {node.weight for node in walk(logits) if isinstance(node, Linear)}
    b.keeps_float32 = target.half and any(map(_needs_float32, walk(logits)))
    b.symbols = {
        BATCH: partial(b.dimension, "input_ids", 0),
        **dict.fromkeys((LENGTH, SPAN), partial(b.dimension, "input_ids", 1)),
        TOTAL: partial(b.dimension, "attention_mask", 1),
    }
    norms = [node for node in nodes if isinstance(node, Norm) and layers.adds_residual(node)]
    norm_of = {} if target.standard_ops else {norm.x: norm for norm in norms}
    for node in nodes:
        if node in norm_of:
            b.names[node] = layers.lower_residual_norm(b, norm_of[node])
        else:
            lower_node(b, node)
    scores = b.value(logits, torch.float32)
    if target.vocabulary:
        scores = fit_logits(b, scores, target.vocabulary)
    _name_output(b, scores)
    packed = {
        name: PackedMatrix(bits=node.value.bits, block=node.value.block, rows=node.shape[0], columns=node.shape[1])
        for node, name in b.packed.items()
    }
    model, invariant = _model(b, logits, cached), is_batch_invariant(logits, list(_with_bodies(b.nodes)))
    return Lowered(model, b.initializers, b.sizes, b.states, packed, b.cuda_capability, invariant)


def _needs_float32(node: Node) -> bool:
    """Return whether the node accumulates over positions, or makes a float of a whole number such as an id.

    Such values lose in float16 what a long text needs, and so do the gates before them and the differences after.
    """
    if isinstance(node, Cast):
        return node.dtype.is_floating_point and node.x.dtype in (torch.int32, torch.int64, torch.float64)
    return node.data_dependent and isinstance(node, Cumsum | RunningSum | Scan | RecurrentLayer | LinearAttention)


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
        kind = onnx_type(getattr(torch, state.dtype))
        for ports, name, when in ((inputs, state.input, "past"), (outputs, state.output, "present")):
            shape = (state.heads, f"{when}_sequence_length", state.width) if state.grows else state.shape
            ports.append(declare(name, kind, BATCH, *shape))
    if not b.target.is_for_other_runtimes:
        inputs.append(helper.make_value_info(LOGITS_TO_KEEP, layers.OPTIONAL_COUNT))
    opsets = [helper.make_opsetid("", OPSET)]
    if not b.target.standard_ops:
        opsets.append(helper.make_opsetid(MICROSOFT, 1))
    functions = kernel_bodies.functions((node.op_type for node in _with_bodies(b.nodes)), OPSET)
    if functions:
        opsets.append(helper.make_opsetid(DOMAIN, 1))
    graph = helper.make_graph(b.nodes, "kvport", inputs, outputs)
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="kvport", functions=functions
    )
