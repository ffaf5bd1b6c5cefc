"""Brings a module to the CPU and to float32: by a copy that leaves the original alone, and by redirecting GPU calls."""

import copy
import re
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_HALF = (torch.float16, torch.bfloat16)
_SEQUENCES = (list, tuple, set)


def cpu_copy(module: nn.Module, share_weights: bool = True) -> nn.Module:
    """Return a float32 CPU copy of a module, without torch.compile's and the data-parallel wrappers.

    With `share_weights`, parameters that need no cast or move keep their memory.
    """
    return _copier_for(module, share_weights).copy(module)


def cpu_copy_with(module: nn.Module, arguments: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    """Copy a module and a call's arguments together. An argument that is a part of the module stays one."""
    copier = _copier_for(module, share_weights=True)
    return copier.copy(module), copier.copy(arguments)


def on_cpu(value: Any) -> Any:
    """Return a float32 CPU copy of any other value, and of the tensors inside it."""
    return _Copier(True, _HALF).copy(value)


def _copier_for(module: nn.Module, share_weights: bool) -> "_Copier":
    double = any(parameter.dtype == torch.float64 for parameter in module.parameters())
    return _Copier(share_weights, (*_HALF, torch.float64) if double else _HALF)


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside torch.compile's and the data-parallel wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrapped(inner)


class _Copier:
    """Copies a module. `copy.deepcopy` would duplicate the weights, and refuse what a model in training often holds."""

    def __init__(self, share_weights: bool, cast: tuple[torch.dtype, ...]) -> None:
        self.share_weights = share_weights
        self.cast = cast
        self.memo: dict[int, Any] = {}
        self.originals: list[Any] = []  # Kept alive, so that no id is used twice.

    def copy(self, value: Any) -> Any:
        if id(value) not in self.memo:
            self.originals.append(value)
            self.memo[id(value)] = self._make(value)
        return self.memo[id(value)]

    def _make(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return self._module(value) if unwrapped(value) is value else self.copy(unwrapped(value))
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, torch.device) or (isinstance(value, str) and value.partition(":")[0] in ("cuda", "mps")):
            return type(value)("cpu")
        if isinstance(value, torch.dtype):
            return torch.float32 if value in self.cast else value
        if isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
            copied = self.memo[id(value)] = copy.copy(value)
            copied.update({key: self.copy(item) for key, item in value.items()})
            return copied
        if type(value) in _SEQUENCES:
            return type(value)(self.copy(item) for item in value)
        return self._callable(value) if isinstance(value, FunctionType | MethodType | partial) else self._other(value)

    def _module(self, module: nn.Module) -> nn.Module:
        copied = self.memo[id(module)] = object.__new__(type(module))
        # These come first: other attributes may refer to them from inside objects that deepcopy handles.
        self.copy((module._parameters, module._buffers, module._modules))
        if hasattr(module, "__deepcopy__"):  # Its pickling methods are not meant for copies, and may refuse.
            vars(copied).update(self.copy(nn.Module.__getstate__(module)))
        else:
            copied.__setstate__(self.copy(module.__getstate__()))
        if "_original_forward" in vars(copied):  # accelerate's mixed precision, which would call the original.
            vars(copied).pop("forward", None)
        return copied

    def _tensor(self, tensor: Tensor) -> Tensor:
        is_weight = isinstance(tensor, nn.Parameter)
        dtype = torch.float32 if tensor.dtype in self.cast else tensor.dtype
        # A forward pass may write to its buffers.
        copied = tensor.detach().to("cpu", dtype, copy=tensor.is_inference() or not (is_weight and self.share_weights))
        return nn.Parameter(copied, requires_grad=False) if is_weight else copied

    def _callable(self, function: Any) -> Any:
        """Return the same function, working on the copies of the modules that it is bound to or closes over."""
        if isinstance(function, partial):
            return partial(self.copy(function.func), *self.copy(function.args), **self.copy(function.keywords))
        if isinstance(function, MethodType):
            owner = function.__self__
            return MethodType(function.__func__, self.copy(owner)) if isinstance(owner, nn.Module) else function
        if compiled := getattr(function, "_torchdynamo_orig_callable", None):
            return self.copy(compiled)
        if not function.__closure__:
            return function
        cells = tuple(map(self._cell, function.__closure__))
        copied = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
        copied.__kwdefaults__ = function.__kwdefaults__
        vars(copied).update(vars(function))
        return copied

    def _cell(self, cell: CellType) -> CellType:
        if cell != CellType() and isinstance(cell.cell_contents, nn.Module | Tensor):
            return CellType(self.copy(cell.cell_contents))
        return cell

    def _other(self, value: Any) -> Any:
        if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
            return value
        known = len(self.memo)
        try:
            return copy.deepcopy(value, self.memo)
        except Exception:  # A lock, a file or a process group, which the copy can share.
            while len(self.memo) > known:  # Forget what was left half made.
                self.memo.popitem()
            return value


_ACCELERATOR = re.compile(r"(cuda|mps)(:\d+)?")


class OnCpu(TorchFunctionMode):
    """Makes every device the CPU. With `widen`, a cast to half precision becomes one to float32, like the weights."""

    def __init__(self, widen: bool = False) -> None:
        super().__init__()
        self.halves = {torch.float16: torch.float32, torch.bfloat16: torch.float32} if widen else {}

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func in (Tensor.cuda, Tensor.pin_memory):
            return args[0]
        if self.halves and func in (Tensor.half, Tensor.bfloat16):
            return args[0].float()
        if func is torch.device and (isinstance(first := next(iter(args), None), int) or first == "cuda"):
            return func("cpu")
        kwargs = {name: self._moved(value, name == "device") for name, value in (kwargs or {}).items()}
        kwargs.pop("pin_memory", None)
        takes_device = getattr(func, "__name__", "") in ("to", "_parse_to")
        return func(*(self._moved(value, takes_device) for value in args), **kwargs)

    def _moved(self, value: Any, is_device: bool) -> Any:
        if isinstance(value, torch.dtype):
            return self.halves.get(value, value)
        named = isinstance(value, str | torch.device) and _ACCELERATOR.fullmatch(str(value))
        return "cpu" if named or (is_device and type(value) is int) else value
