"""A linear layer whose weights arrived quantized."""

import torch
from torch import Tensor, nn


@torch.library.custom_op("kvport::packed_linear", mutates_args=())
def packed_linear(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> Tensor:
    """x Wᵀ, where W[o, k] = (codes[o, k] − zeros[o, groups[k]]) · scales[o, groups[k]], rounded to the scales' type.

    One operator, so that a tracer sees the codes and not their product.
    """
    weight = (codes.float() - zeros.float()[:, groups]) * scales.float()[:, groups]
    return nn.functional.linear(x, weight.to(scales.dtype).to(x.dtype))


@packed_linear.register_fake
def _(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0]))


class PackedLinear(nn.Module):
    """`codes` is uint8 [out, in]; `scales` and uint8 `zeros` are [out, groups]; int64 `groups` [in] maps columns."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor
    groups: Tensor
    bias: Tensor | None

    def __init__(
        self, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int, bias: Tensor | None = None
    ) -> None:
        super().__init__()
        self.bits = bits
        for name, tensor in {"codes": codes, "scales": scales, "zeros": zeros, "groups": groups, "bias": bias}.items():
            self.register_buffer(name, tensor)

    def forward(self, x: Tensor) -> Tensor:
        y = packed_linear(x, self.codes, self.scales, self.zeros, self.groups, self.bits)
        return y if self.bias is None else y + self.bias
