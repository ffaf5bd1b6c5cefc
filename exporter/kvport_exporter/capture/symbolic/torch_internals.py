"""Gathers the private names of torch that the tracer needs, so that a new release of torch has one file to break."""

from functools import cache
from typing import Any

import torch

from kvport_exporter.errors import ExportError

NEWEST_TRIED = "2.13"

try:
    from torch._C import DisableTorchFunction
    from torch._C import _disabled_torch_function_impl as no_torch_function
    from torch._C._functorch import is_functorch_wrapped_tensor
    from torch._decomp import decomposition_table
    from torch.fx.experimental import symbolic_shapes as _gives_symint_its_arithmetic  # noqa: F401
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._python_dispatch import _disable_current_modes as outside_tracing

    wrapper_subclass = torch.Tensor._make_wrapper_subclass
except (ImportError, AttributeError) as error:
    raise ExportError(
        f"torch {torch.__version__} lacks a name that the exporter needs ({error}). "
        f"The newest release tried is {NEWEST_TRIED}: pip install 'torch=={NEWEST_TRIED}.*'"
    ) from error

__all__ = [
    "DisableTorchFunction",
    "TorchDispatchMode",
    "decomposition_table",
    "is_under_vmap",
    "no_torch_function",
    "outside_tracing",
    "returns_a_view",
    "shares_memory",
    "storage_of",
    "version_of",
    "wrapper_subclass",
    "writes_to_a_tensor",
]


def writes_to_a_tensor(operator: Any) -> bool:
    """Return whether the ATen operator mutates one of its arguments."""
    return operator._schema.is_mutable


@cache
def returns_a_view(operator: Any) -> bool:
    """Return whether the ATen operator's schema says that a result may alias an argument."""
    return any(result.alias_info for result in operator._schema.returns)


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Return whether two real tensors have the same storage."""
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def storage_of(tensor: torch.Tensor) -> int:
    """Return a number that real tensors have in common if they share memory."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def version_of(tensor: torch.Tensor) -> int:
    """Return a real tensor's version counter, which counts the writes to it."""
    return 0 if tensor.is_inference() else tensor._version


def is_under_vmap(value: Any) -> bool:
    """Return whether `vmap` has wrapped the tensor. Torch unwraps it itself, before the tracer sees the operator."""
    return isinstance(value, torch.Tensor) and is_functorch_wrapped_tensor(value)
