"""Lowers a mixture of experts to ONNX Runtime's MoE, or to QMoE if its weights are packed."""

from math import inf
from typing import Any

import torch

from kvport_exporter.ir.layers import Experts
from kvport_exporter.ir.ops import Constant
from kvport_exporter.ir.packed import Packed
from kvport_exporter.onnx.builder import MICROSOFT, Builder
from kvport_exporter.onnx.layers import INT8_KERNEL, stored_packed
from kvport_exporter.onnx.limits import AMPERE
from kvport_exporter.onnx.registry import lowers

_NEVER_CHOSEN = {torch.float32: -1e30, torch.float16: -1e4}


@lowers(Experts)
def _experts(b: Builder, node: Experts) -> str:
    """Write a mixture of experts as one kernel.

    The kernel does its own top-k and softmax, so it is given scores that reproduce the model's routing.
    These are the logarithms of the chosen experts' weights. The kernel normalizes them, which a last product undoes.
    """
    b.require_cuda_capability(AMPERE)
    dtype, activation = b.dtype(node), node.activation
    x, shares = b.value(node.x, dtype), b.value(node.shares, dtype)
    floor = b.op("Expand", b.literal(_NEVER_CHOSEN[dtype], dtype), b.shape((node.shape[0], node.count)))
    scores = b.op("ScatterElements", floor, b.value(node.chosen), b.op("Log", shares), axis=1)
    attributes: dict[str, Any] = {"k": node.chosen.shape[1], "normalize_routing_weights": 1}
    attributes["activation_type"] = activation.kind.removesuffix("_tanh")
    if activation.kind == "swiglu":
        attributes |= {"swiglu_fusion": 1, "activation_alpha": activation.alpha, "activation_beta": activation.beta}
        attributes["swiglu_limit"] = None if activation.limit == inf else activation.limit

    def by_expert(constant: Constant | None) -> str:
        return b.weight(constant, dtype, lambda rows: rows.unflatten(0, (node.count, -1))) if constant else ""

    if isinstance(packed := node.first.value, Packed):
        (*first, first_zeros), (*second, second_zeros) = (
            stored_packed(b, matrix, dtype, node.count) for matrix in (node.first, node.second)
        )
        layers = [*first, by_expert(node.first_bias), *second, by_expert(node.second_bias)]
        layers += ["", "", "", first_zeros, second_zeros]
        attributes |= {"expert_weight_bits": packed.bits, "block_size": packed.block}
        if b.target.limits.rounds_activations:
            attributes["accuracy_level"] = INT8_KERNEL
        if b.target.cuda:  # By default, CUDA takes the codes to be in its own interleaved order already.
            attributes["weights_prepacked"] = 0
        mixed = b.op("QMoE", x, scores, *layers, domain=MICROSOFT, **attributes)
    else:
        layers = [by_expert(part) for part in (node.first, node.first_bias, node.second, node.second_bias)]
        mixed = b.op("MoE", x, scores, *layers, domain=MICROSOFT, **attributes)
    return b.op("Mul", mixed, b.op("ReduceSum", shares, b.size(1)))
