"""Tells weights that were loaded from those that still hold their random initial values."""

from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_MARK = "kvport_initial"
_DRAWN = frozenset(
    "empty empty_like new_empty rand rand_like randn randn_like normal normal_ uniform_ kaiming_uniform_ "
    "trunc_normal_ bernoulli_".split()
)
_CONSTANT = frozenset(
    "fill_ zero_ constant_ zeros_like ones_like full_like new_zeros new_ones new_full new_tensor".split()
)
_ARITHMETIC = frozenset("add sub mul div __add__ __radd__ __sub__ __mul__ __rmul__ __truediv__ cat stack".split())


class Provenance(TorchFunctionMode):
    """Marks the memory of each random or uninitialised tensor, and of what is computed from one.

    The mark goes when other values are copied in. So it does not matter how a script loads its weights.
    """

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in ("copy_", "__setitem__"):
            _mark(args[0], len(args) > 1 and _is_marked(args[-1 if name == "__setitem__" else 1]))
        elif name in _DRAWN or name in _CONSTANT:
            _mark(result, name in _DRAWN)
        elif args and isinstance(result, Tensor | tuple) and result is not args[0] and name not in ("__get__", "grad"):
            sources = args[0] if name in ("cat", "stack") else args if name in _ARITHMETIC else args[:1]
            if any(map(_is_marked, sources)):
                for part in result if isinstance(result, tuple) else (result,):
                    _mark(part, True)
        return result


def never_loaded(module: nn.Module) -> list[str]:
    return [name for name, weight in module.named_parameters() if _is_marked(weight)]


def _is_marked(value: Any) -> bool:
    with suppress(RuntimeError, NotImplementedError, ValueError):  # Sparse and wrapped tensors have no storage.
        return isinstance(value, Tensor) and getattr(value.untyped_storage(), _MARK, False)
    return False


def _mark(value: Any, is_initial: bool) -> None:
    if isinstance(value, Tensor) and (is_initial and value.is_floating_point()) != _is_marked(value):
        with suppress(RuntimeError, NotImplementedError, ValueError):
            setattr(value.untyped_storage(), _MARK, is_initial)
