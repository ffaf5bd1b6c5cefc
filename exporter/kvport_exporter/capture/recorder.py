"""Runs a module once on traced tensors, and records its operators as a graph."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kvport_common.errors import Remedy
from kvport_common.model_calls import preserved
from kvport_exporter.capture.operators import arithmetic, complex_numbers, gather_scatter, layers, layout  # noqa: F401
from kvport_exporter.capture.operators.registry import RULES, as_type, is_dependent, record_opaque
from kvport_exporter.capture.operators.subscripts import get_item, set_item
from kvport_exporter.capture.readback.reader import READER, Answers, Reader
from kvport_exporter.capture.symbolic.aliasing import ALWAYS_CONTIGUOUS, ask_torch, note_call, with_torchs_aliasing
from kvport_exporter.capture.symbolic.frames import (
    source_line,
    user_frame,
    was_caught_by_the_model,
    was_raised_by_a_slip,
    was_raised_on_purpose,
)
from kvport_exporter.capture.symbolic.guards import GUARDS, Guards, refusal
from kvport_exporter.capture.symbolic.memory import Memory
from kvport_exporter.capture.symbolic.sym_numbers import SYMBOLIC, unwrap, wrap
from kvport_exporter.capture.symbolic.tensor import TracedTensor, forget_sizes
from kvport_exporter.capture.symbolic.torch_internals import (
    DisableTorchFunction,
    TorchDispatchMode,
    decomposition_table,
    is_under_vmap,
    storage_of,
    version_of,
    writes_to_a_tensor,
)
from kvport_exporter.errors import log_bug
from kvport_exporter.ir.node import ORIGIN, Node, Origin, leaves, made_at
from kvport_exporter.ir.ops import Constant, InputIds
from kvport_exporter.ir.sizes import Shape, is_symbolic

MAX_OPERATIONS = 1_000_000


@dataclass
class Run:
    """The result of one run: a graph or an error, and the guards and branches that it rests on."""

    guards: Guards
    reader: Reader
    logits: Node | None = None
    error: Exception | None = None
    """What the model's code, or the tracer, raised instead."""
    operations: int = 0
    explored_operations: int = 0
    """The operations of this run and of those that explored the other sides of its branches."""
    forks: frozenset[str] = frozenset()
    """The lines of the data-dependent branches that have both sides in the graph."""
    looped: bool = False
    """Whether any node was made inside a loop over the length."""


def run(module: nn.Module, ids: Shape, guards: Guards, answers: Answers, limit: int = MAX_OPERATIONS) -> Run:
    """Run the module on token ids of this shape, for at most `limit` operations. An error is returned, not raised."""
    result = Run(guards, Reader(guards, answers))

    def record() -> None:
        GUARDS.set(guards)
        READER.set(result.reader)
        recorder = _Recorder(result, limit)
        with torch.inference_mode(), preserved(module), _eager(), _FunctionHooks(recorder), recorder:
            result.logits = recorder.adopt(module(TracedTensor(InputIds(ids)))).node
            for part in module.modules() if guards.counters else ():
                guards.counters.watch(id(part), vars(part))  # type: ignore[union-attr]

    try:
        copy_context().run(record)
    except Exception as error:  # The model's own code may raise anything.
        if was_raised_by_a_slip(error):
            log_bug(error)
        result.error = error
    else:
        # With real tensors the model's `except` would not have run, so this graph is not what the model computes.
        if swallowed := next(filter(was_caught_by_the_model, guards.refusals), None):
            result.logits, result.error = None, swallowed
    finally:
        forget_sizes()
    return result


@contextmanager
def _eager() -> Iterator[None]:
    # If Dynamo was never imported, nothing was compiled, and importing it takes seconds.
    is_compiled = "torch._dynamo" in sys.modules
    with (
        warnings.catch_warnings(action="ignore"),
        torch.compiler.set_stance("force_eager") if is_compiled else nullcontext(),
        torch.jit.optimized_execution(False),
    ):
        yield


class _Recorder(TorchDispatchMode):
    """Records each ATen operator by its rule, or else by torch's decompositions, or else as an opaque node."""

    def __init__(self, result: Run, limit: int) -> None:
        super().__init__()
        self.reader = result.reader
        self._run = result
        self._limit = limit
        self._adopted: dict[int, TracedTensor] = {}
        self._by_storage: dict[int, list[Memory]] = defaultdict(list)
        self._sharing: dict[Memory, list[Memory]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or else torch imports Dynamo, only to switch it off around every operator.

    def adopt(self, value: Any) -> Any:
        """Return a real tensor, such as a weight, as a traced constant. A write to that leaves the real one alone."""
        if not isinstance(value, Tensor) or isinstance(value, TracedTensor) or is_under_vmap(value):
            return value
        if id(value) not in self._adopted:
            with DisableTorchFunction():
                self._adopted[id(value)] = traced = TracedTensor(Constant(value))
                traced.history.real = value
                self._note_sharing(traced, storage_of(value))
        return self._adopted[id(value)]

    def _note_sharing(self, traced: TracedTensor, storage: int) -> None:
        """Note which real tensors are views of one another. A write to one makes the others unreadable."""
        sharing = self._by_storage[storage]
        if any(other.writes for other in sharing):
            traced.memory.invalidate()
        sharing.append(traced.memory)
        self._sharing[traced.memory] = sharing

    def adopt_all(self, args: Any) -> Any:
        """Adopt the tensors in nested arguments."""
        if type(args) in (tuple, list):
            return type(args)(map(self.adopt_all, args))
        return {key: self.adopt_all(value) for key, value in args.items()} if type(args) is dict else self.adopt(args)

    @contextmanager
    def recording(self, name: str) -> Iterator[None]:
        """Count one operation, and give the nodes that the block makes its name and source line."""
        self._run.operations += 1
        if self._run.operations > self._limit:
            raise refusal(
                f"a forward pass takes over {self._limit:,} operations; a smaller --context avoids that",
                Remedy(context="N"),
            )
        origin = None if ORIGIN.get() else Origin(f"{name} at {source_line()}")
        with made_at(origin or ORIGIN.get()), DisableTorchFunction():
            yield
        if origin:  # Only now, as the operator itself may start the loop, which `unbind` does.
            origin.loop = self._run.guards.current_loop()
            self._run.looped |= origin.loop is not None

    def call(self, name: str, traced: Callable[..., Any], real: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        """Record one operator. `real` is torch's own version of `traced`, which `aliasing.py` may call later."""
        is_outermost = not ORIGIN.get()
        with self.recording(name):
            results = traced(*args, **kwargs)
        if is_outermost and name not in ALWAYS_CONTIGUOUS:
            note_call(results, real, args, kwargs)
        return results

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        with self:
            args, kwargs = self.adopt_all((args, kwargs or {}))
            return self.call(func.overloadpacket.__name__, partial(self._dispatch, func), func, args, kwargs)

    def _dispatch(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = func.overloadpacket.__name__
        if writes_to_a_tensor(func) and (written := self._write(name, args, dict(kwargs))) is not NotImplemented:
            return written
        if name in RULES and (result := RULES[name](*args, **kwargs)) is not NotImplemented:
            return with_torchs_aliasing(func, args, kwargs, result, is_torchs_own=False)
        # A table can be made by any operator, so it is not worth the risk of torch's deeper decompositions.
        deeper = decomposition_table.get(func) if any(map(is_dependent, leaves(args))) else None
        for attempt in filter(None, (func.decompose, deeper)):
            try:
                if (result := attempt(*args, **kwargs)) is not NotImplemented:
                    return with_torchs_aliasing(func, args, kwargs, result, is_torchs_own=attempt is not deeper)
            except RuntimeError as error:
                # Some of torch's definitions take concrete sizes only. If the arguments themselves are at fault,
                # `record_opaque` raises again, as it calls the operator with concrete sizes.
                if was_raised_on_purpose(error) or not any(map(_has_symbols, leaves([args, list(kwargs.values())]))):
                    raise
        if writes_to_a_tensor(func):
            raise refusal(f"{ORIGIN.get()} writes to a tensor in a way that is not modelled")
        return with_torchs_aliasing(func, args, kwargs, record_opaque(func, args, kwargs), is_torchs_own=False)

    def _write(self, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Record an in-place operator as its functional version, whose result is then written to the tensor."""
        target = kwargs.pop("out", None)
        if target is None and name.endswith("_"):
            target, name = args[0], name.replace("__i", "__") if name.startswith("__i") else name[:-1]
        twin = RULES.get(name) or getattr(torch.ops.aten, name, None)
        if not isinstance(target, TracedTensor) or twin is None:
            return NotImplemented
        if (result := twin(*args, **kwargs)) is NotImplemented and hasattr(torch.ops.aten, name):
            result = getattr(torch.ops.aten, name)(*args, **kwargs)
        if result is NotImplemented:
            return result
        value = as_type(result, target.dtype).node
        if target.ndim != value.rank or 0 in target.node.shape:  # Torch resizes an empty `out`.
            target.become(TracedTensor(value))
            return target
        target.memory.write(value)
        root = target.memory.root
        for other in self._sharing.get(root, ()):
            if other is not root and root.writes:
                other.invalidate()
        return target


class _FunctionHooks(TorchFunctionMode):
    """Handles the calls that must be caught before torch's dispatcher sees them."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        args, kwargs = self._recorder.adopt_all((args, kwargs or {}))
        reader, guards = self._recorder.reader, GUARDS.get()
        if guards.counters and not ORIGIN.get():
            guards.watch_variables()
            args, kwargs = _without_counters((args, kwargs), guards)
            if func in _SIZE_GETTERS and guards.escapes and user_frame() is sys._getframe(1):
                # A stack of a loop's results has a concrete length, on which the code may branch with no guard.
                for size in leaves([func(*args, **kwargs)]):
                    if type(size) is int:
                        guards.counters.note_concrete(size)
        if func in _REPLACED_FUNCTIONS and not any(map(is_under_vmap, leaves(args))):
            return self._recorder.call(*_REPLACED_FUNCTIONS[func], func, args, kwargs)
        if func is Tensor.is_contiguous and isinstance(args[0], TracedTensor):
            answer, lengths = ask_torch(lambda real: func(real, *args[1:], **kwargs), args[0].history)
            guards.require(lengths)
            return answer is not False
        if func == _VERSION and isinstance(args[0], TracedTensor):
            real = args[0].history.real
            return (0 if real is None else version_of(real)) + args[0].memory.writes
        if func == _SET_DATA:
            return args[0].become(args[1])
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
            before = TracedTensor(args[0].memory)
            before.become(args[0])
            args[0].become(getattr(before, func.__name__[:-1])(*args[1:], **kwargs))
            return args[0]
        return func(*args, **kwargs)


_REPLACED_FUNCTIONS: dict[Any, tuple[str, Callable[..., Any]]] = {
    Tensor.__getitem__: ("indexing", get_item),
    Tensor.__setitem__: ("indexing", set_item),
    Tensor.contiguous: ("contiguous", layout.contiguous),
    functional.one_hot: ("one_hot", gather_scatter.one_hot),
    torch.triu_indices: ("triu_indices", partial(gather_scatter.triangle_indices, torch.triu)),
    torch.tril_indices: ("tril_indices", partial(gather_scatter.triangle_indices, torch.tril)),
}
"""Torch's versions skip work by sizes and strides that are not the real tensor's, or take concrete sizes only."""
_VERSION, _SET_DATA = Tensor._version.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_SIZE_GETTERS = (Tensor.shape.__get__, Tensor.size, Tensor.numel, Tensor.__len__)  # type: ignore[attr-defined]
_FROM_DATA = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
_RESHAPING_IN_PLACE = tuple(
    getattr(Tensor, name) for name in "unsqueeze_ squeeze_ transpose_ t_ swapaxes_ swapdims_ as_strided_".split()
)


def _has_symbols(value: Any) -> bool:
    return any(map(is_symbolic, value.node.shape if isinstance(value, TracedTensor) else [unwrap(value)]))


def _without_counters(value: Any, guards: Guards) -> Any:
    if isinstance(value, SYMBOLIC):
        size = guards.without_counters(unwrap(value))
        return value if size is unwrap(value) else wrap(size, guards, value.node.kind)
    if type(value) in (tuple, list):
        return type(value)(_without_counters(part, guards) for part in value)
    if type(value) is slice:
        return slice(*_without_counters((value.start, value.stop, value.step), guards))
    return {key: _without_counters(part, guards) for key, part in value.items()} if type(value) is dict else value


def _from_sizes(data: Any, dtype: torch.dtype | None) -> Tensor:
    real = any(isinstance(leaf, float | torch.SymFloat) for leaf in leaves([data]))
    dtype = dtype or (torch.float32 if real else torch.int64)
    if isinstance(data, tuple | list):
        return torch.stack([_from_sizes(part, dtype) for part in data])
    return as_type(data, dtype)
