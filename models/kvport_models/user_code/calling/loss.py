"""Takes the logits that enter the loss, from a forward pass that returns nothing else."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from kvport_models.user_code.calling.outputs import is_vocabulary

_LAYOUT = frozenset("__getitem__ view reshape flatten transpose permute movedim contiguous squeeze float to".split())
_CLASS_AXES = {"cross_entropy": 1, "nll_loss": 1, "log_softmax": -1}
_SOURCE = "kvport_source"


class _Reached(BaseException):
    """Not an Exception, which the model's own code might catch."""


def entering_loss(
    forward: Callable[[], Any], unshifted: Tensor | None, vocabularies: Collection[int], to_the_end: bool
) -> dict[str, Tensor]:
    """Return the tensor that enters the first loss, and the one that it was cut from, as in `logits[:, :-1]`.

    A trainer's wrapper may read `ids[:, :-1]` and keep the last id as a target. Of `unshifted` it gets every id.
    A loss whose classes are far from all the `vocabularies`, such as a router's, is passed over.
    With `to_the_end`, the rest of the pass runs too, as far as it can.
    """
    watcher = _Watcher(unshifted, vocabularies, to_the_end)
    try:
        with watcher:
            forward()
    except (_Reached, Exception):
        if watcher.entering is None:
            raise
    entering = watcher.entering
    return {} if entering is None else {"entering": entering, "uncut": getattr(entering, _SOURCE, entering)}


class _Watcher(TorchFunctionMode):
    def __init__(self, unshifted: Tensor | None, vocabularies: Collection[int], to_the_end: bool) -> None:
        super().__init__()
        self.unshifted = unshifted
        self.vocabularies = vocabularies
        self.to_the_end = to_the_end
        self.entering: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if self.entering is None and name in _CLASS_AXES and self._is_vocabulary(args[0].shape[_CLASS_AXES[name]]):
            self.entering = args[0]
            if not self.to_the_end:
                raise _Reached
        if func is Tensor.__getitem__ and args[0] is self.unshifted and _drops_last(args[1]):
            self.unshifted = None
            return args[0]
        result = func(*args, **(kwargs or {}))
        if name in _LAYOUT and args and isinstance(result, Tensor) and result is not args[0]:
            setattr(result, _SOURCE, getattr(args[0], _SOURCE, args[0]))
        return result

    def _is_vocabulary(self, classes: int) -> bool:
        """Return whether this many classes may be the vocabulary. A size that is no int is a symbolic length."""
        return isinstance(classes, int) and (not self.vocabularies or is_vocabulary(classes, self.vocabularies))


def _drops_last(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, slice) and type(part.stop) is int and part.stop == -1 for part in parts)
