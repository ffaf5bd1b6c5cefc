"""Decides whether a file is batch-invariant: a token's logits have the same bits whatever else is in its pass.

The runtime may then batch a request that names a seed, and still give it one text.
"""

from collections.abc import Sequence

import onnx

from kvport.kernels import OPERATORS
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.layers import Norm
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import ACTIVATIONS, kind_of

_MOVE_VALUES = {"Concat", "Expand", "Gather", "Identity", "Reshape", "Shape", "Slice", "Split", "Squeeze", "Transpose"}
_MOVE_VALUES |= {"Unsqueeze", "If", "Optional", "OptionalGetElement", "OptionalHasElement"}
_ROUND_EXACTLY = {"Add", "Sub", "Mul", "Div", "Neg", "Min", "Relu", "Cast"}
_ON_WHOLE_VECTORS = {"Gelu", "FastGelu", "QuickGelu", "LayerNormalization", "SimplifiedLayerNormalization"}
_ON_WHOLE_VECTORS |= {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}
"""These treat all rows alike if each fills whole vectors. What is left over may be computed by other code."""
_INVARIANT = {*OPERATORS, *_MOVE_VALUES, *_ROUND_EXACTLY, *_ON_WHOLE_VECTORS}
_WIDEST_VECTOR = 16


def is_batch_invariant(logits: Node, lowered: Sequence[onnx.NodeProto]) -> bool:
    """Check a graph, and the ONNX nodes that it became, against an allow-list. It assumes kvport's CPU kernels."""
    vectorized = [node for node in walk(logits) if isinstance(node, Norm) or kind_of(node) in ACTIVATIONS]
    widths = [node.shape[-1] if node.rank else 1 for node in vectorized]
    masks = {node.output[0] for node in lowered if "attention_mask" in node.input}
    return all(isinstance(width, int) and not width % _WIDEST_VECTOR for width in widths) and all(
        node.op_type in _INVARIANT or (node.op_type == "ReduceSum" and node.input[0] in masks) for node in lowered
    )
