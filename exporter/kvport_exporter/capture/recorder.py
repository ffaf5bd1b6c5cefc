"""One run of a module on tensors that have sizes and no values."""

import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kvport_exporter.capture import complex_rules, index_rules, layer_rules, layout_rules, math_rules  # noqa: F401
from kvport_exporter.capture.frames import is_our_bug, source_line
from kvport_exporter.capture.guards import Guards
from kvport_exporter.capture.indexing import get_item, set_item
from kvport_exporter.capture.opaque import record_opaque
from kvport_exporter.capture.reading import READER, Answers, Reader
from kvport_exporter.capture.rules import RULES, as_type, is_dependent
from kvport_exporter.capture.symbols import SYMBOLIC
from kvport_exporter.capture.tensor import GUARDS, Traced, forget_sizes
from kvport_exporter.capture.torch_internals import (
    DisableTorchFunction,
    TorchDispatchMode,
    decomposition_table,
    is_under_vmap,
    writes_to_a_tensor,
)
from kvport_exporter.errors import Unsupported, bugs_are_fatal
from kvport_exporter.ir.node import ORIGIN, Node, leaves
from kvport_exporter.ir.ops import Constant, Ids
from kvport_exporter.ir.sizes import Shape

MAX_OPERATIONS = 1_000_000


@dataclass
class Run:
    guards: Guards
    reader: Reader
    logits: Node | None = None
    error: Exception | None = None
    """What the model's code, or the tracer, raised instead."""
    operations: int = 0
    looped: set[str] = field(default_factory=set)
    """The origins of the nodes that were made inside a loop over the length."""


def run(module: nn.Module, ids: Shape, guards: Guards, answers: Answers, limit: int = MAX_OPERATIONS) -> Run:
    result = Run(guards, Reader(guards, answers))

    def record() -> None:
        GUARDS.set(guards)
        READER.set(result.reader)
        recorder = _Recorder(result, limit)
        with torch.inference_mode(), preserved(module), _eager(), _Adoption(recorder), recorder:
            result.logits = recorder.adopt(module(Traced(Ids(ids)))).node

    try:
        copy_context().run(record)
    except Exception as error:  # The model's own code may raise anything.
        if bugs_are_fatal() and is_our_bug(error):
            raise
        result.error = error
    finally:
        forget_sizes()
    return result


@contextmanager
def preserved(module: nn.Module) -> Iterator[None]:
    """Put back whatever a forward pass stores on the module, so that every run starts alike."""
    saved = [(part.__dict__, dict(part.__dict__)) for part in module.modules()]
    held = [(one, copy(one)) for state, _ in saved for one in state.values() if type(one) in (dict, OrderedDict, list)]
    try:
        yield
    finally:
        for container, contents in [*saved, *held]:
            container.clear()
            container.update(contents) if isinstance(container, dict) else container.extend(contents)


@contextmanager
def _eager() -> Iterator[None]:
    with (
        warnings.catch_warnings(action="ignore"),
        torch.compiler.set_stance("force_eager"),
        torch.jit.optimized_execution(False),
    ):
        yield


class _Recorder(TorchDispatchMode):
    def __init__(self, result: Run, limit: int) -> None:
        super().__init__()
        self.reader = result.reader
        self._run = result
        self._limit = limit
        self._adopted: dict[int, tuple[Tensor, Traced]] = {}

    def adopt(self, value: Any) -> Any:
        """Weights and other real tensors enter as constants. Writing to one changes only its stand-in."""
        if not isinstance(value, Tensor) or isinstance(value, Traced) or is_under_vmap(value):
            return value
        if id(value) not in self._adopted:
            with DisableTorchFunction():
                self._adopted[id(value)] = value, Traced(Constant(value))
        return self._adopted[id(value)][1]

    def adopt_all(self, args: Any) -> Any:
        if type(args) in (tuple, list):
            return type(args)(map(self.adopt_all, args))
        return {key: self.adopt_all(value) for key, value in args.items()} if type(args) is dict else self.adopt(args)

    @contextmanager
    def recording(self, name: str) -> Iterator[None]:
        self._run.operations += 1
        if self._run.operations > self._limit:
            raise Unsupported(f"a pass takes over {self._limit:,} operations; a smaller --context avoids that")
        outermost = None if ORIGIN.get() else ORIGIN.set(f"{name} at {source_line()}")
        try:
            with DisableTorchFunction():
                yield
        finally:
            if outermost:
                self._run.looped.update([ORIGIN.get()] * self._run.guards.in_loop())
                ORIGIN.reset(outermost)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        with self.recording(func.overloadpacket.__name__), self:
            return self._dispatch(func, self.adopt_all(args), self.adopt_all(kwargs or {}))

    def _dispatch(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if writes_to_a_tensor(func) and (written := self._write(name, args, kwargs)) is not None:
            return written
        if name in RULES and (result := RULES[name](*args, **kwargs)) is not NotImplemented:
            return result
        # A table can be made by any operator, so it is not worth the risk of torch's deeper decompositions.
        deeper = decomposition_table.get(func) if any(map(is_dependent, leaves(args))) else None
        for attempt in filter(None, (func.decompose, deeper)):
            try:
                if (result := attempt(*args, **kwargs)) is not NotImplemented:
                    return result
            except RuntimeError as error:
                if "symbolic sizes" not in str(error):  # Some of torch's own take plain sizes only.
                    raise
        return record_opaque(func, args, kwargs)

    def _write(self, name: str, args: tuple, kwargs: dict[str, Any]) -> Traced | None:
        """An operator that writes to a tensor is its functional twin, and then a new node for that tensor."""
        if "out" in kwargs:
            target = kwargs.pop("out")
        elif name.endswith("_"):
            target, name = args[0], name.replace("__i", "__") if name.startswith("__i") else name[:-1]
        else:
            return None
        result = (RULES.get(name) or getattr(torch.ops.aten, name))(*args, **kwargs)
        target.write(as_type(result, target.dtype).node)
        return target


class _Adoption(TorchFunctionMode):
    """What has to happen before torch's dispatcher sees a call."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        args, kwargs = self._recorder.adopt_all((args, kwargs or {}))
        reader = self._recorder.reader
        if func in (Tensor.__getitem__, Tensor.__setitem__) and not any(map(is_under_vmap, leaves(args))):
            with self._recorder.recording("indexing"):
                return (get_item if func is Tensor.__getitem__ else set_item)(*args)
        if func is Tensor.item:
            return reader.item(args[0])
        if func is Tensor.tolist:
            return reader.values(args[0], Tensor.tolist, lambda array: array.tolist())
        if func is Tensor.numpy or func is Tensor.__array__:
            return reader.values(args[0], lambda real: func(real, *args[1:], **kwargs), lambda array: array)
        if func is Tensor.__format__:
            return repr(args[0])
        if func in _FROM_DATA and any(isinstance(leaf, SYMBOLIC) for leaf in leaves(args[-1:])):
            return _from_sizes(args[-1], kwargs.get("dtype") or (args[0].dtype if len(args) > 1 else None))
        if func in _RESHAPING_IN_PLACE:
            x = args[0]
            x.data = result = getattr(x.clone(), func.__name__[:-1])(*args[1:], **kwargs)
            x.__dict__.update(result.__dict__)
            return x
        return func(*args, **kwargs)


_FROM_DATA = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
_RESHAPING_IN_PLACE = (Tensor.unsqueeze_, Tensor.squeeze_, Tensor.transpose_, Tensor.t_)


def _from_sizes(data: Any, dtype: torch.dtype | None) -> Tensor:
    real = any(isinstance(leaf, float | torch.SymFloat) for leaf in leaves([data]))
    dtype = dtype or (torch.float32 if real else torch.int64)
    if isinstance(data, tuple | list):
        return torch.stack([_from_sizes(part, dtype) for part in data])
    return as_type(data, dtype)
