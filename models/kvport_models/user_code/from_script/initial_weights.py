"""Tells weights that were loaded from those that still hold their random initial values."""

import random
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from kvport_models.user_code.running.patching import replaced

_MARK, _READ = "kvport_initial", "kvport_read"
_DRAWN = frozenset(
    "empty empty_like new_empty rand rand_like randn randn_like normal normal_ uniform_ kaiming_uniform_ "
    "trunc_normal_ bernoulli_".split()
)
_CONSTANT = frozenset(
    "fill_ zero_ constant_ zeros_like ones_like full_like new_zeros new_ones new_full new_tensor".split()
)
_ARITHMETIC = frozenset("add sub mul div __add__ __radd__ __sub__ __mul__ __rmul__ __truediv__ cat stack".split())
_NUMPY_DRAWS = "rand randn random random_sample ranf normal standard_normal uniform laplace standard_t".split()
_PYTHON_DRAWS = ("gauss", "normalvariate", "uniform", "random")


class InitialWeightTracker(TorchFunctionMode):
    """Marks the memory of each random or uninitialised tensor, and of what is computed from one.

    The mark goes when other values are copied in. So it does not matter how a script loads its weights.
    Values that NumPy or `random` drew cannot be followed. They are known by their count when they become a weight.
    """

    def __init__(self) -> None:
        super().__init__()
        self._drawn: Counter[int] = Counter()
        """How many arrays of each size were drawn outside torch, and have not become a weight yet."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Mark the random tensors that are made in this block, by torch, NumPy or `random`."""
        generator, random_state = self._counting(np.random.Generator), self._counting(np.random.RandomState)
        with ExitStack() as stack:
            for owner, names in ((np.random, _NUMPY_DRAWS), (random, _PYTHON_DRAWS)):
                for name in names:
                    stack.enter_context(replaced(owner, name, self._draw))
            stack.enter_context(patch.multiple(np.random, Generator=generator, RandomState=random_state))
            stack.enter_context(
                replaced(np.random, "default_rng", lambda make, *a, **k: generator(make(*a, **k).bit_generator))
            )
            stack.enter_context(register_module_parameter_registration_hook(lambda _, name, one: self._claim(one)))
            stack.enter_context(replaced(torch._utils, "_rebuild_tensor", _read_from_file))
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("copy_", "__setitem__", "__set__") and len(args) > 1:
            self._claim(args[-1 if name == "__setitem__" else 1])
        result = func(*args, **(kwargs or {}))
        if name in ("copy_", "__setitem__"):
            source = args[-1 if name == "__setitem__" else 1] if len(args) > 1 else None
            if not isinstance(source, int | float):  # `weight[padding] = 0` loads nothing.
                _mark(args[0], _is_marked(source))
        elif name in _DRAWN:
            _mark(result, True)
        elif name in _CONSTANT:
            if _is_marked(result) and _covers_its_memory(result):  # nn.Embedding zeroes only its padding row.
                _mark(result, False)
        elif args and isinstance(result, Tensor | tuple) and result is not args[0] and name not in ("__get__", "grad"):
            sources = args[0] if name in ("cat", "stack") else args if name in _ARITHMETIC else args[:1]
            if any(map(_is_marked, sources)):
                for part in result if isinstance(result, tuple) else (result,):
                    _mark(part, True)
        return result

    def _draw(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._drawn[np.size(result)] += 1
        return result

    def _counting(self, kind: type) -> type:
        """Subclass a NumPy generator, whose methods cannot be replaced. Plain ones pass for its instances."""

        def counted(method: Any) -> Any:
            return lambda *args, **kwargs: self._draw(method, *args, **kwargs)

        methods = {name: counted(getattr(kind, name)) for name in _NUMPY_DRAWS if hasattr(kind, name)}
        lenient = type("Lenient", (type,), {"__instancecheck__": lambda _, value: isinstance(value, kind)})
        return lenient(kind.__name__, (kind,), methods)

    def _claim(self, value: Any) -> None:
        """Mark a tensor that is to be a weight, if just so many values were drawn, at once or one by one."""
        if not self._drawn or not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or value.is_sparse:
            return
        size, one_by_one = value.numel(), self._drawn.pop(1, 0)
        was_drawn = size > 1 and (self._drawn[size] > 0 or one_by_one == size)
        if was_drawn and not _is_marked(value) and not hasattr(value.untyped_storage(), _READ):
            self._drawn -= Counter([size])
            _mark(value, True)


def _read_from_file(original: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Mark a tensor from torch.load as read, so that it is never taken for a random draw of its size."""
    tensor = original(*args, **kwargs)
    setattr(tensor.untyped_storage(), _READ, True)
    return tensor


def never_loaded(module: nn.Module) -> list[str]:
    """Return the names of the parameters that still hold their random initial values."""
    return [name for name, weight in module.named_parameters() if _is_marked(weight)]


def _covers_its_memory(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes()


def _is_marked(value: Any) -> bool:
    with suppress(RuntimeError, NotImplementedError, ValueError):  # Sparse and wrapped tensors have no storage.
        return isinstance(value, Tensor) and getattr(value.untyped_storage(), _MARK, False)
    return False


def _mark(value: Any, is_initial: bool) -> None:
    if isinstance(value, Tensor) and (is_initial and value.is_floating_point()) != _is_marked(value):
        with suppress(RuntimeError, NotImplementedError, ValueError):
            setattr(value.untyped_storage(), _MARK, is_initial)
