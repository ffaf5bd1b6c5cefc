"""Runs code that was written for a GPU on the CPU."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ACCELERATOR = re.compile(r"(cuda|mps)(:\d+)?")


class OnCpu(TorchFunctionMode):
    """Every device is the CPU. With `widen`, a cast to half precision is one to float32, like the weights."""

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
