"""Checks that a model's weights and activations fit the range of float16."""

import torch
from torch import Tensor

from kvport_common.errors import Remedy
from kvport_exporter.errors import ExportError
from kvport_exporter.ir.analysis.ranges import STRONG_MASK
from kvport_exporter.ir.evaluate import on_tokens
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node, Values

_LARGEST = torch.finfo(torch.float16).max


def require_half_range(logits: Node, batches: list[Tensor]) -> None:
    """Raise ExportError if a weight, or an activation on these batches, overflows float16.

    The graph runs in torch. On a CPU, ONNX Runtime computes much of a float16 graph in float32, and would hide it.
    """

    def checked(node: Node, value: Values) -> Tensor:
        result = node.compute(value)
        if node.data_dependent or isinstance(node, Linear):
            _require_in_range(result, node)
        if isinstance(node, Linear) and node.weight not in checked_weights:
            _require_in_range(value(node.weight), node)
            checked_weights.add(node.weight)
        return result

    checked_weights: set[Node] = set()
    for ids in batches:
        on_tokens(logits, ids).finish(checked)


def _require_in_range(values: Tensor | list[Tensor], node: Node) -> None:
    if isinstance(values, Tensor) and values.dtype == torch.float32 and values.numel():
        # A mask stands in for −∞, and works as well at −65,504.
        size = max(float(values.max()), -float(values.where(values > STRONG_MASK, 0).min()))
        if size > _LARGEST:
            raise ExportError(
                f"This model overflows float16: {node.location} reaches {size:.3g}, and the "
                f"largest float16 is {_LARGEST:.0f}. Use --precision fp32, or int8 without --device cuda.",
                Remedy(precision="fp32", target_kl=None, calibration_text=None),
            )
