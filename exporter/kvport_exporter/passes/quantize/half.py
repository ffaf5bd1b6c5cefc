"""Whether activations fit float16."""

import torch
from torch import Tensor

from kvport_common.errors import Remedy
from kvport_exporter.errors import ExportError
from kvport_exporter.ir.evaluate import on_tokens
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node, Values

LARGEST = torch.finfo(torch.float16).max
_MASKED = -1e8  # At or below this a score is a mask's stand-in for −∞, and may saturate.


def require_half_range(logits: Node, batches: list[Tensor]) -> None:
    """Measured in torch: on a CPU, ONNX Runtime computes much of a float16 graph in float32, and would hide it."""

    def step(node: Node, value: Values) -> Tensor:
        result = node.compute(value)
        watched = [result, value(node.weight)] if isinstance(node, Linear) else [result] * node.data_dependent
        for values in watched:
            if isinstance(values, Tensor) and values.dtype == torch.float32 and values.numel():
                size = max(float(values.max()), -float(values.where(values > _MASKED, 0).min()))
                if size > LARGEST:
                    raise ExportError(
                        f"This model overflows float16: {node.location} reaches {size:.3g}, and the "
                        f"largest float16 is {LARGEST:.0f}. Use --precision fp32, or int8 without --device cuda.",
                        Remedy(precision="fp32"),
                    )
        return result

    for ids in batches:
        on_tokens(logits, ids).finish(step)
