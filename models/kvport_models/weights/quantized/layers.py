"""Puts layers of integer codes in the places of a float model's linear layers, and takes them out for peft."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kvport_common import mapped
from kvport_models.packed import PackedLinear
from kvport_models.weights.quantized.formats import Unpacked

aten = torch.ops.aten


class _Codes(Tensor):
    """A float32 weight that is dequantized only if something reads it.

    transformers renames and joins weights as it loads them. One that arrives in a layer unread can keep its codes.
    """

    layer: PackedLinear
    transposed: bool

    @staticmethod
    def __new__(cls, layer: PackedLinear, transposed: bool) -> "_Codes":
        shape = layer.codes.shape[::-1] if transposed else layer.codes.shape
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=layer.codes.device)
        tensor.layer, tensor.transposed = layer, transposed
        return tensor

    def data_ptr(self) -> int:
        return self.layer.codes.data_ptr()

    def dequantized(self) -> Tensor:
        return self.layer.weight.T.contiguous() if self.transposed else self.layer.weight

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (aten.detach.default, aten.alias.default):
            return cls(args[0].layer, args[0].transposed)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise NotImplementedError(f"{func} would write to a quantized weight")
        args, kwargs = tree_map_only(cls, cls.dequantized, (args, kwargs or {}))
        result = func(*args, **kwargs)
        is_large_join = func.overloadpacket in (aten.cat, aten.stack) and result.numel() >= mapped.LARGE_TENSOR
        return mapped.Widened.of(mapped.on_disk(result)) if is_large_join else result


def placeholders(unpacked: Unpacked, empty: Any) -> dict[str, Tensor]:
    """Return a float placeholder for each quantized weight, for transformers to load into a model like `empty`."""
    conv1d = {f"{name}.weight" for name, module in empty.named_modules() if _is_conv1d(module)}
    weights: dict[str, Tensor] = {}
    for name, found in unpacked.quantized.items():
        transposed = name in conv1d or f"{empty.base_model_prefix}.{name}" in conv1d
        if isinstance(found, PackedLinear):
            weights[name] = _Codes(found, transposed)
        else:
            weights[name] = found.T if transposed else found
    return weights


def keep_codes(model: nn.Module, unpacked: Unpacked) -> list[str]:
    """Give each linear layer that holds a placeholder its codes, and dequantize the others. Returns the note."""
    kept = 0
    for name, module in list(model.named_modules()):
        weight = module._parameters.get("weight")
        if isinstance(weight, _Codes) and _is_plain_linear(module):
            weight.layer.bias = None if module.bias is None else module.get_parameter("bias").detach()
            weight.layer.replaces_conv1d = weight.transposed
            model.set_submodule(name, weight.layer)
            kept += 1
    mapped.replace_parameters(model, lambda one: mapped.on_disk(one.dequantized()) if isinstance(one, _Codes) else one)
    if not unpacked.quantized:
        return []
    parts = [f"{kept:,} keep their codes"] if kept else []
    parts += [f"{rest:,} are dequantized"] if (rest := len(unpacked.quantized) - kept) else []
    return [
        f"The source has {unpacked.method} weights: {' and '.join(parts)}. Activations are floats, "
        "unless --precision int4 or int8 chooses the faster kernels."
    ]


@contextmanager
def as_float_layers(model: nn.Module) -> Iterator[None]:
    """Replace the layers of codes with the float model's layers. Those that stay unchanged get their codes back."""
    originals: dict[nn.Module, PackedLinear] = {}
    for name, packed in list(model.named_modules()):
        if isinstance(packed, PackedLinear):
            model.set_submodule(name, linear := _float_layer(packed))
            originals[linear] = packed
    yield
    for name, module in list(model.named_modules()):
        if module in originals and torch.equal(module.get_parameter("weight"), _float_weight(originals[module])):
            originals[module].bias = None if module.bias is None else module.get_parameter("bias").detach()
            model.set_submodule(name, originals[module])


def _float_layer(packed: PackedLinear) -> nn.Module:
    """Build the layer that the codes replaced. An adapter may hold a whole copy of it, in that layer's layout."""
    from transformers.pytorch_utils import Conv1D

    inputs, outputs = packed.in_features, packed.out_features
    with torch.device("meta"):
        layer = Conv1D(outputs, inputs) if packed.replaces_conv1d else nn.Linear(inputs, outputs)
    layer.weight = nn.Parameter(mapped.on_disk(_float_weight(packed)), requires_grad=False)
    layer.register_parameter("bias", None if packed.bias is None else nn.Parameter(packed.bias, requires_grad=False))
    return layer


def _float_weight(packed: PackedLinear) -> Tensor:
    return packed.weight.T.contiguous() if packed.replaces_conv1d else packed.weight


def _is_conv1d(module: nn.Module) -> bool:
    """Return whether this is GPT-2's linear layer, whose weight is [inputs, outputs]."""
    return hasattr(module, "nx") and hasattr(module, "nf")


def _is_plain_linear(module: Any) -> bool:
    """Return whether a module only multiplies by its weight and adds its bias.

    A subclass may do more, as some routers do.
    """
    if type(module) is nn.Linear or _is_conv1d(module):
        return True
    if not isinstance(module, nn.Linear):
        return False
    x = torch.randn(1, 2, module.in_features, generator=torch.Generator().manual_seed(0))
    found, expected = module(x), nn.functional.linear(x, module.weight, module.bias)
    return isinstance(found, Tensor) and found.shape == expected.shape and torch.allclose(found, expected, atol=1e-5)
