"""Lays out packed weights as a provider's kernels need them. No weight changes its value.

Linear(x, [50257, 100])      →      Linear(concat(x, zeros), [50264, 128])[..., :50257]
"""

from dataclasses import replace
from functools import cache

from torch.nn import functional

from kvport_exporter.ir import build
from kvport_exporter.ir.graph import rewrite
from kvport_exporter.ir.layers import Experts, Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant, Take
from kvport_exporter.ir.packed import Packed
from kvport_exporter.onnx.limits import KernelLimits


def with_fitted_weights(logits: Node, limits: KernelLimits) -> Node:
    """Split the blocks of the graph's packed matrices, and pad them with zeros, as the limits require."""

    @cache  # A tied matrix stays one constant.
    def fitted(weight: Constant) -> Constant:
        packed = _fitted_matrix(weight.value, limits)
        return weight if packed is weight.value else Constant(packed)

    def fit(node: Node) -> Node | None:
        if isinstance(node, Experts) and _is_packed(node.first):
            return _fitted_experts(node, limits)
        if isinstance(node, Linear) and _is_packed(node.weight) and fitted(node.weight) is not node.weight:
            return _without_padding(_padded_linear(node, fitted(node.weight)), node)
        if isinstance(node, Take) and _is_packed(node.x) and fitted(node.x) is not node.x:
            return _without_padding(node.replace(x=fitted(node.x)), node)
        return None

    return rewrite(logits, fit)


def _is_packed(node: Node) -> bool:
    return isinstance(node, Constant) and isinstance(node.value, Packed)


def _without_padding(padded: Node, original: Node) -> Node:
    return padded if padded.shape == original.shape else build.narrow(padded, padded.rank - 1, 0, original.shape[-1])


def _padded_linear(layer: Linear, weight: Constant) -> Node:
    """Return the layer with a weight that has more rows or columns, and with its input and bias padded to match."""
    rows, columns = (after - before for before, after in zip(layer.weight.shape, weight.shape, strict=True))
    x, last = layer.x, layer.rank - 1
    if columns:
        zero = build.mul(build.narrow(x, last, 0, 1), 0)
        x = build.concat([x, build.expand(zero, (*x.shape[:-1], columns))], last)
    bias = None if layer.bias is None else Constant(functional.pad(layer.bias.value, (0, rows)))
    return layer.replace(x=x, weight=weight, bias=bias)


def _fitted_matrix(packed: Packed, limits: KernelLimits) -> Packed:
    if packed.bits == 4 and packed.block > limits.widest_4_bit_block:
        packed = _with_smaller_blocks(packed, limits.widest_4_bit_block)
    if packed.bits == 8 and limits.needs_whole_8_bit_blocks and packed.width % packed.block:
        packed = replace(packed, width=packed.codes.shape[1])
    if rows := -packed.shape[0] % limits.row_multiple:  # The new rows have scales of zero.
        codes, scales, zeros = (
            functional.pad(x, (0, 0, 0, rows)) for x in (packed.codes, packed.scales, packed.zero_points)
        )
        packed = replace(packed, codes=codes, scales=scales, zeros=None if packed.zeros is None else zeros)
    return packed


def _fitted_experts(experts: Experts, limits: KernelLimits) -> Node:
    """Give both layers the widest block that QMoE takes. If there is none, dequantize them for the float MoE."""
    layers: list[Packed] = [experts.first.value, experts.second.value]

    def fits(layer: Packed, block: int) -> bool:
        needs_pairs = limits.needs_even_expert_blocks and layer.bits == 4 and layer.zeros is not None
        multiples = limits.expert_width_multiple, 2 * block if needs_pairs else block
        return block <= layer.block and all(layer.width % multiple == 0 for multiple in multiples)

    block = next((block for block in limits.expert_blocks if all(fits(layer, block) for layer in layers)), None)
    if block == layers[0].block:
        return experts
    first, second = (Constant(_with_smaller_blocks(layer, block) if block else layer.dequantize()) for layer in layers)
    return experts.replace(first=first, second=second)


def _with_smaller_blocks(packed: Packed, block: int) -> Packed:
    """Split each block into equal parts, which repeat its scale and zero point."""
    parts, blocks = packed.block // block, -(-packed.width // block)
    scales, zeros = (x.repeat_interleave(parts, 1)[:, :blocks] for x in (packed.scales, packed.zero_points))
    codes = packed.codes[:, : blocks * block]
    return replace(packed, codes=codes, scales=scales, zeros=None if packed.zeros is None else zeros)
