"""Takes the logits that enter the loss, from a forward pass that returns nothing else."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_LAYOUT = frozenset("__getitem__ view reshape flatten transpose permute movedim contiguous squeeze float to".split())
_SOURCE = "kvport_source"


class _Reached(BaseException):
    """Not an Exception, which the model's own code might catch."""


def entering_loss(forward: Callable[[], Any], unshifted: Tensor | None) -> list[Tensor]:
    """What enters the loss, and the tensor that it was only cut or reshaped from, as in `logits[:, :-1]`.

    A trainer's wrapper may read `ids[:, :-1]` and keep the last id as a target. Of `unshifted` it gets every id.
    """
    try:
        with _Watcher(unshifted):
            forward()
    except _Reached as reached:
        entering = reached.args[0]
        return [entering, getattr(entering, _SOURCE, entering)]
    return []


class _Watcher(TorchFunctionMode):
    def __init__(self, unshifted: Tensor | None) -> None:
        super().__init__()
        self.unshifted = unshifted

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func in (F.cross_entropy, F.nll_loss):
            raise _Reached(args[0])
        if func is Tensor.__getitem__ and args[0] is self.unshifted and _drops_last(args[1]):
            self.unshifted = None
            return args[0]
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _LAYOUT and args and isinstance(result, Tensor) and result is not args[0]:
            setattr(result, _SOURCE, getattr(args[0], _SOURCE, args[0]))
        return result


def _drops_last(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, slice) and type(part.stop) is int and part.stop == -1 for part in parts)
