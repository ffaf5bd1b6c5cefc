"""Defines the linear layer that keeps the integer codes of weights that arrived quantized."""

import torch
from torch import Tensor, nn

from kvport_common.mapped import on_disk

_WEIGHTS_AT_ONCE = 1 << 20


@torch.library.custom_op("kvport::packed_linear", mutates_args=())
def packed_linear(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> Tensor:
    """Compute x Wᵀ, where W[o, k] = (codes[o, k] − zeros[o, groups[k]]) · scales[o, groups[k]].

    W is rounded to the scales' type. This is one operator, so that the tracer sees the codes and not their product.
    """
    rows = max(_WEIGHTS_AT_ONCE // codes.shape[1], 1)
    pieces = zip(codes.split(rows), scales.split(rows), zeros.split(rows), strict=True)
    return torch.cat([nn.functional.linear(x, _dequantized(*piece, groups).to(x.dtype)) for piece in pieces], -1)


@packed_linear.register_fake
def _(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0]))


def _dequantized(codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor) -> Tensor:
    width, count = codes.shape[1], scales.shape[1]
    if width % count == 0 and torch.equal(groups, torch.arange(width) // (width // count)):  # Faster than indexing.
        weight = codes.float().unflatten(1, (count, -1)).sub_(zeros[..., None]).mul_(scales[..., None]).flatten(1)
    else:
        weight = codes.float().sub_(zeros.index_select(1, groups)).mul_(scales.index_select(1, groups))
    return weight.to(scales.dtype).float()


class PackedLinear(nn.Module):
    """A linear layer of uint8 `codes` [out, in], with `scales` and uint8 `zeros` [out, groups].

    `groups` [in] gives each column its group. The layer keeps copies, so it does not depend on the file.
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor
    groups: Tensor
    bias: Tensor | None
    replaces_conv1d = False
    """Whether the float model has GPT-2's Conv1D in this place, whose weight is [in, out]."""

    def __init__(self, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> None:
        super().__init__()
        self.bits, (self.out_features, self.in_features) = bits, codes.shape
        if zeros.shape != scales.shape or len(scales) != len(codes) or groups.shape != codes.shape[1:]:
            raise ValueError(f"{list(codes.shape)} codes do not go with {list(scales.shape)} scales")
        if groups.min() < 0 or groups.max() >= scales.shape[1]:
            raise ValueError("g_idx names groups that the layer does not have")
        if int(codes.max()) >= 1 << bits:
            raise ValueError(f"the codes have more than {bits} bits")
        for name, tensor in {"codes": codes, "scales": scales, "zeros": zeros, "groups": groups.long()}.items():
            self.register_buffer(name, on_disk(tensor.clone(memory_format=torch.contiguous_format)))
        self.register_buffer("bias", None)

    @property
    def weight(self) -> Tensor:
        """The dequantized float32 weight, for code that reads a layer's weight and does not call the layer."""
        return _dequantized(self.codes, self.scales, self.zeros, self.groups)

    def forward(self, x: Tensor) -> Tensor:
        y = packed_linear(x, self.codes, self.scales, self.zeros, self.groups, self.bits)
        return y if self.bias is None else y + self.bias
