"""Stops running code at a forward pass on token ids, and always before it trains."""

import _thread
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any, cast

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from kvport_models import lora
from kvport_models.own.calling import FirstCall
from kvport_models.own.calling.arguments import is_ids
from kvport_models.own.running.patching import replaced
from kvport_models.own.running.process import is_users

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Stopped(BaseException):
    """Not an Exception, which a script might catch and carry on from."""


@contextmanager
def stopping(
    at_forward: Callable[[nn.Module, FirstCall, list[FrameType]], bool], at_training: Callable[[], None]
) -> Iterator[None]:
    """`at_forward` gets the model, its arguments and the stack, innermost first, and says whether to stop there."""
    owner, stopped = threading.current_thread(), threading.Event()

    def stop() -> None:
        stopped.set()
        if threading.current_thread() is not owner and owner is threading.main_thread():
            _thread.interrupt_main()  # It may be waiting for this thread's text.
        raise Stopped

    def call(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if stopped.is_set():
            raise Stopped
        if _has_ids([*args, *kwargs.values()]) and any(weight.ndim == 2 for weight in _sized(module)):
            frames = list(_stack(sys._getframe(2)))
            if at_forward(*_outermost(module, args, kwargs, frames), frames):
                stop()
        return original(module, *args, **kwargs)

    def train(*args: Any, **kwargs: Any) -> None:
        if not stopped.is_set():
            at_training()
        stop()

    try:  # A step may run the forward pass itself, as a closure. Without gradients it changes nothing.
        with (
            replaced(nn.Module, "__call__", call),
            replaced(torch.autograd, "backward", train),
            register_optimizer_step_post_hook(train),
        ):
            yield
    except BaseException:  # A script may fail in any way while it cleans up.
        if not stopped.is_set():
            raise


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _sized(module: nn.Module) -> Iterator[nn.Parameter]:
    return (weight for weight in module.parameters() if not nn.parameter.is_lazy(weight))


def _has_ids(values: Any) -> bool:
    return any(is_ids(value) or (isinstance(value, Mapping) and any(map(is_ids, value.values()))) for value in values)


def _outermost(module: nn.Module, args: Any, kwargs: Any, frames: list[FrameType]) -> tuple[nn.Module, FirstCall]:
    """`model.forward(ids)` goes past `__call__`, so the first module to be called may be only the embedding."""
    selves = [(frame, frame.f_locals.get("self")) for frame in reversed(frames)]
    owners = [(frame, owner) for frame, owner in selves if isinstance(owner, nn.Module) and not _passes_on(owner)]
    for frame, owner in owners:
        if lora.is_peft(owner):  # Its `generate` calls only the model inside, which cannot merge the adapter.
            return owner, _outermost(module, args, kwargs, [])[1]
        names, _, keywords, values = inspect.getargvalues(frame)
        arguments = {name: values[name] for name in names[1:] if name in values} | values.get(keywords or "", {})
        if frame.f_code.co_name == "forward" and _has_ids(arguments.values()):
            defaults = inspect.signature(owner.forward).parameters
            given = {n: v for n, v in arguments.items() if n not in defaults or v is not defaults[n].default}
            return owner, _first_call(given)
    if owners and isinstance(module, nn.Embedding):  # From another method, such as `generate`.
        return owners[0][1], FirstCall({})
    while _passes_on(module):
        module = next(module.children())
    called = cast(Any, module).get_base_model() if lora.is_peft(module) else module
    parameters = inspect.signature(called.forward).parameters.values()
    names = [p.name for p in parameters if p.kind not in _VARIADIC] or ["ids"]
    return module, _first_call(dict(zip(names, args, strict=False)) | kwargs)


def _first_call(arguments: dict[str, Any]) -> FirstCall:
    if any(map(is_ids, arguments.values())):
        return FirstCall(arguments)
    batches = (value for value in arguments.values() if isinstance(value, Mapping))
    return FirstCall(dict(next(batches, {})), packed=True)


def _passes_on(module: nn.Module) -> bool:
    """A library's wrapper, for parallelism or precision, that hands its arguments to the module inside."""
    file = getattr(sys.modules.get(type(module).__module__), "__file__", None)
    if file is None or is_users(file) or lora.is_peft(module) or next(module.children(), None) is None:
        return False
    return all(p.kind in _VARIADIC for p in inspect.signature(module.forward).parameters.values())
