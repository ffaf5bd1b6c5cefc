"""Lowers the operators whose state is the last few positions."""

import torch

from kvport_exporter.ir import build
from kvport_exporter.ir.layers import Conv
from kvport_exporter.ir.stateful import CausalConv, PrependWindow
from kvport_exporter.onnx.builder import END, MICROSOFT, Builder
from kvport_exporter.onnx.registry import lower_as, lowers


def state_dtype(b: Builder, dtype: torch.dtype) -> torch.dtype:
    """Return the type in which a fixed-size state holds values of `dtype`."""
    if dtype == torch.float64 or (dtype == torch.float16 and b.target.half):
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int64


@lowers(PrependWindow)
def _prepend_window(b: Builder, node: PrependWindow) -> str:
    dtype = state_dtype(b, b.dtype(node))
    state = b.fixed_state("window", (node.count, node.shape[2]), dtype, node)
    joined = b.op("Concat", state.input, b.value(node.x, dtype), axis=1)
    b.several("Slice", [joined, *map(b.size, (-node.count, END, 1))], [state.output])
    return joined if dtype == b.dtype(node) else b.cast(joined, b.dtype(node))


@lowers(CausalConv)
def _causal_conv(b: Builder, node: CausalConv) -> str:
    channels, dtype = node.shape[2], b.dtype(node)
    has_kernel = b.target.has_kernel("CausalConvWithState", "channels_last", "dilation")
    if not has_kernel or dtype not in (torch.float32, torch.float16):
        window = build.move(PrependWindow(node.x, node.reach).at(node.origin), 1, 2)
        y = build.move(Conv(window, node.weight, (1,), (0,), (node.dilation,), channels), 1, 2)
        return lower_as(b, y if node.bias is None else build.add(y, node.bias))
    state = b.fixed_state("window", (node.reach, channels), dtype, node)
    inputs = [*(b.value(x, dtype) for x in (node.x, node.weight, node.bias)), state.input]
    attributes = {"activation": "none", "channels_last": 1}  # Its own SiLU is slower than a separate one.
    if node.dilation > 1:
        attributes["dilation"] = node.dilation
    return b.several("CausalConvWithState", inputs, [None, state.output], MICROSOFT, **attributes)[0]
