"""Mixtures of experts, as ONNX Runtime's MoE and QMoE."""

from math import inf
from typing import Any

import torch

from kvport_exporter.ir.layers import Experts
from kvport_exporter.ir.ops import Constant
from kvport_exporter.ir.packed import Packed
from kvport_exporter.onnx.builder import MICROSOFT, Builder
from kvport_exporter.onnx.layers import INT8_KERNEL, stored_packed
from kvport_exporter.onnx.registry import lowers

_NEVER_CHOSEN = -1e30


@lowers(Experts)
def _experts(b: Builder, node: Experts) -> str:
    """The kernel takes the k best of its scores and their softmax. The logarithms of the shares make it take ours."""
    x, shares, form = b.value(node.x), b.value(node.shares), node.activation
    floor = b.op("Expand", b.literal(_NEVER_CHOSEN, node.dtype), b.shape((node.shape[0], node.count)))
    scores = b.op("ScatterElements", floor, b.value(node.chosen), b.op("Log", shares), axis=1)
    attributes: dict[str, Any] = {"k": node.chosen.shape[1], "normalize_routing_weights": 1}
    attributes["activation_type"] = form.kind.removesuffix("_tanh")
    if form.kind == "swiglu":
        attributes |= {"swiglu_fusion": 1, "activation_alpha": form.alpha, "activation_beta": form.beta}
        attributes["swiglu_limit"] = None if form.limit == inf else form.limit

    def each(constant: Constant | None) -> str:
        return b.weight(constant, torch.float32, lambda rows: rows.unflatten(0, (node.count, -1))) if constant else ""

    if isinstance(packed := node.first.value, Packed):
        (*first, first_zeros), (*second, second_zeros) = (
            stored_packed(b, matrix, torch.float32, node.count) for matrix in (node.first, node.second)
        )
        layers = [*first, each(node.first_bias), *second, each(node.second_bias), "", "", "", first_zeros, second_zeros]
        attributes |= {"expert_weight_bits": packed.bits, "block_size": packed.block, "accuracy_level": INT8_KERNEL}
        mixed = b.op("QMoE", x, scores, *layers, domain=MICROSOFT, **attributes)
    else:
        layers = [each(one) for one in (node.first, node.first_bias, node.second, node.second_bias)]
        mixed = b.op("MoE", x, scores, *layers, domain=MICROSOFT, **attributes)
    return b.op("Mul", mixed, b.op("ReduceSum", shares, b.size(1)))
