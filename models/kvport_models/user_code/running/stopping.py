"""Stops running code at a forward pass on token ids, and always before it trains."""

import _thread
import inspect
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from kvport_common.errors import KvportError, Remedy
from kvport_models import adapters
from kvport_models.user_code.calling import FirstCall
from kvport_models.user_code.calling.arguments import is_ids, is_one_hot
from kvport_models.user_code.running.patching import replaced
from kvport_models.user_code.running.process import is_users

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Stopped(BaseException):
    """Unwinds the script. It is no Exception, which a script might catch and carry on from.

    A bare `except` catches it all the same. When it is then garbage, it makes the script's next line raise another.
    """

    def __init__(self, stopper: "Stopper") -> None:
        self.stopper = stopper

    def __del__(self) -> None:
        self.stopper.raise_at_next_line()


class Forward(NamedTuple):
    """A forward pass on token ids that is about to run."""

    module: nn.Module
    call: FirstCall
    frames: list[FrameType]
    """The stack, innermost first."""
    given: tuple[tuple[Any, ...], dict[str, Any]] | None
    """The positional and keyword arguments. None if the pass has begun already, past `__call__`."""


class Answer(NamedTuple):
    """What the code gets from its forward pass, which then does not run."""

    result: Any


class Stopper:
    """Stops the code that runs in the thread that made it, from that thread or any other."""

    def __init__(self) -> None:
        self.owner, self.is_stopped, self.is_over = threading.current_thread(), False, False
        self._tracer = sys.gettrace()
        self._timer: threading.Timer | None = None

    def stop(self) -> NoReturn:
        """Raise `Stopped` here, and interrupt the owning thread if this is another."""
        if not self.is_stopped and threading.current_thread() is not self.owner:
            self._interrupt()  # It may be waiting for this thread's text.
        self.is_stopped = True
        raise Stopped(self)

    def stop_after(self, seconds: float) -> None:
        """Interrupt the code after a time, in case it never comes to another place where it can be stopped."""
        self._timer = threading.Timer(seconds, self._interrupt)
        self._timer.start()

    def raise_at_next_line(self) -> None:
        """Have the user's code raise `Stopped` at its next line, after it has swallowed one."""
        if self.is_over or threading.current_thread() is not self.owner:
            return
        for frame in _stack(sys._getframe(2)):
            if frame.f_globals.get("__name__", "").startswith("kvport_"):
                break
            if is_users(frame.f_code.co_filename):
                frame.f_trace = self._at_line
                sys.settrace(lambda *_: None)

    def end(self) -> None:
        """Cancel the timer and the line tracing, once the code has ended."""
        self.is_over = True
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        if sys.gettrace() is not self._tracer:
            sys.settrace(self._tracer)

    def _at_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and sys.exception() is None and not self.is_over:
            raise Stopped(self)
        return self._at_line

    def _interrupt(self) -> None:
        self.is_stopped = True
        if self.owner is threading.main_thread() and not self.is_over:
            wake = partial(signal.pthread_kill, self.owner.ident or 0) if hasattr(signal, "pthread_kill") else None
            (wake or _thread.interrupt_main)(signal.SIGINT)


@contextmanager
def stopping(at_forward: Callable[[Forward], bool | Answer], at_training: Callable[[], None]) -> Iterator[Stopper]:
    """Run a block until `at_forward` stops it at a forward pass on ids, or until it starts to train.

    `at_forward` may also answer for the pass. Passes that it makes itself are let run.
    """
    stopper, deciding = Stopper(), threading.local()

    def call(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if stopper.is_stopped:
            stopper.stop()
        is_on_ids = not getattr(deciding, "now", False) and _has_ids([*args, *kwargs.values()])
        if is_on_ids and any(weight.ndim == 2 for weight in _sized(module)):
            deciding.now = True
            try:
                decision = at_forward(_outermost(module, args, kwargs, list(_stack(sys._getframe(2)))))
            finally:
                deciding.now = False
            if isinstance(decision, Answer):
                return decision.result
            if decision:
                stopper.stop()
        return original(module, *args, **kwargs)

    def train(*args: Any, **kwargs: Any) -> None:
        if not stopper.is_stopped:
            at_training()
        stopper.stop()

    try:  # A step may run the forward pass itself, as a closure. Without gradients it changes nothing.
        with (
            replaced(nn.Module, "__call__", call),
            replaced(torch.autograd, "backward", train),
            register_optimizer_step_post_hook(train),
        ):
            try:
                yield stopper
            finally:
                stopper.end()
    except BaseException:  # A script may fail in any way while it cleans up.
        if not stopper.is_stopped:
            raise


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _sized(module: nn.Module) -> Iterator[nn.Parameter]:
    return (weight for weight in module.parameters() if not nn.parameter.is_lazy(weight))


def _has_ids(values: list[Any]) -> bool:
    """Return whether a call's arguments hold token ids: as such, in a dict, or first and as one-hot vectors."""
    inside = (inner for value in values if isinstance(value, Mapping) for inner in value.values())
    return any(map(is_ids, [*values, *inside])) or any(map(is_one_hot, values[:1]))


def _outermost(module: nn.Module, args: Any, kwargs: Any, frames: list[FrameType]) -> Forward:
    """Find the outermost module of this pass on the stack.

    `model.forward(ids)` bypasses `__call__`, so the first module to be called may be only the embedding.
    """
    selves = [(frame, frame.f_locals.get("self")) for frame in reversed(frames)]
    owners = [(frame, owner) for frame, owner in selves if isinstance(owner, nn.Module) and not _passes_on(owner)]
    for frame, owner in owners:
        if adapters.is_peft(owner):  # Its `generate` calls only the model inside, which cannot merge the adapter.
            return Forward(owner, _outermost(module, args, kwargs, []).call, frames, None)
        names, _, keywords, values = inspect.getargvalues(frame)
        arguments = {name: values[name] for name in names[1:] if name in values} | values.get(keywords or "", {})
        if frame.f_code.co_name == "forward" and _has_ids(list(arguments.values())):
            defaults = inspect.signature(owner.forward).parameters
            given = {n: v for n, v in arguments.items() if n not in defaults or v is not defaults[n].default}
            return Forward(owner, _first_call(given), frames, None)
    if owners and isinstance(module, nn.Embedding):  # From another method, such as `generate`.
        return Forward(owners[0][1], FirstCall({}), frames, None)
    while _passes_on(module):
        module = next(module.children())
    called = cast(Any, module).get_base_model() if adapters.is_peft(module) else module
    parameters = inspect.signature(called.forward).parameters.values()
    names = [p.name for p in parameters if p.kind not in _VARIADIC] or ["ids"]
    if any(value is not None and not is_ids(value) for value in args[len(names) :]):
        raise KvportError(
            f"The script passes {type(module).__name__}.forward more than token ids through *args. Give those "
            "parameters names, or wrap the model in a module whose forward(ids) returns the logits.",
            Remedy(model="FILE.py:Name"),
        )
    return Forward(module, _first_call(dict(zip(names, args, strict=False)) | kwargs), frames, (args, kwargs))


def _first_call(arguments: dict[str, Any]) -> FirstCall:
    if any(map(is_ids, arguments.values())):
        return FirstCall(arguments)
    for name, value in list(arguments.items())[:1]:
        if is_one_hot(value):
            return FirstCall(arguments | {name: value.argmax(-1)}, one_hot=value.shape[-1])
    batches = (value for value in arguments.values() if isinstance(value, Mapping))
    return FirstCall(dict(next(batches, {})), packed=True)


def _passes_on(module: nn.Module) -> bool:
    """Return whether this is a library's wrapper that hands its arguments to the module inside."""
    file = getattr(sys.modules.get(type(module).__module__), "__file__", None)
    if file is None or is_users(file) or adapters.is_peft(module) or next(module.children(), None) is None:
        return False
    return all(p.kind in _VARIADIC for p in inspect.signature(module.forward).parameters.values())
