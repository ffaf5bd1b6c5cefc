"""One run of a module on valueless tensors, giving a graph at that batch size and length."""

import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kvport_exporter.capture import complex_rules, index_rules, layer_rules, layout_rules, math_rules  # noqa: F401
from kvport_exporter.capture.rules import RULES, as_type, is_dependent
from kvport_exporter.capture.segments import Segments
from kvport_exporter.capture.tensor import ORIGIN, TRACED_LENGTH, Traced, blank, on_meta
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build, ops
from kvport_exporter.ir.node import Node, leaves, map_leaves, walk

MAX_OPERATIONS = 1_000_000
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<")
_BEFORE_START = -(1 << 40)


@dataclass(frozen=True)
class Point:
    """The sizes of one run."""

    rows: int
    length: int
    routed: int
    """What any count that depends on the ids is taken to be, such as the tokens that choose an expert."""


@dataclass
class Decisions:
    """What the runs of one model answer where its code asks for a value that depends on the ids, by source line."""

    branches: dict[str, bool] = field(default_factory=dict)
    numbers: set[str] = field(default_factory=set)
    per_token: dict[str, bool] = field(default_factory=dict)
    asked: int = 0


def run(module: nn.Module, point: Point, decisions: Decisions) -> list[Node]:
    """The nodes that the logits need, in order."""
    recorder = _Recorder(point, decisions)
    TRACED_LENGTH.set(point.length)
    with torch.inference_mode(), preserved(module), _eager():
        ids = Traced(Node(ops.ids, (), (point.rows, point.length), torch.int64))
        with _Adoption(recorder), recorder:
            return walk(recorder.adopt(module(ids)).node)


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


def source_line() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    assert frame is not None
    return f"{_file_name(frame.f_code.co_filename)}:{frame.f_lineno}"


@cache
def _file_name(path: str) -> str:
    return Path(path).name


class _Recorder(TorchDispatchMode):
    def __init__(self, point: Point, decisions: Decisions) -> None:
        super().__init__()
        self.point = point
        self.decisions = decisions
        self._adopted: dict[int, tuple[Tensor, Traced]] = {}
        self._operations = 0
        self._segments: Segments | None = None

    def adopt(self, value: Any) -> Any:
        """Weights and other real tensors enter as constants. Writing to one changes only its stand-in."""
        if not isinstance(value, Tensor) or isinstance(value, Traced):
            return value
        if id(value) not in self._adopted:
            self._adopted[id(value)] = value, Traced(build.constant(value))
        return self._adopted[id(value)][1]

    def adopt_all(self, args: Any) -> Any:
        if type(args) in (tuple, list):
            return type(args)(map(self.adopt_all, args))
        return {key: self.adopt_all(value) for key, value in args.items()} if type(args) is dict else self.adopt(args)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise Unsupported(f"a pass takes over {MAX_OPERATIONS:,} operations; a smaller --context avoids that")
        outermost = None if ORIGIN.get() else ORIGIN.set(f"{func.overloadpacket.__name__} at {source_line()}")
        try:
            with torch._C.DisableTorchFunction(), self:
                return self._dispatch(func, self.adopt_all(args), self.adopt_all(kwargs or {}))
        finally:
            if outermost:
                ORIGIN.reset(outermost)

    def _dispatch(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if name in ("_local_scalar_dense", "item", "is_nonzero"):
            return self.read(args[0].bool() if name == "is_nonzero" else args[0], Tensor.item)
        if name == "equal":
            return args[0].shape == args[1].shape and bool((args[0] == args[1]).all())
        if name == "nonzero":
            return self._nonzero(args[0])
        if self._segments and (runs := self._segments.record(name, args, kwargs)) is not None:
            return runs
        if name.startswith("_assert"):
            return None
        if func._schema.is_mutable and (written := self._write(name, args, kwargs)) is not None:
            return written
        # A table can be made by any operator, so it is not worth the risk of torch's deeper decompositions.
        deeper = decomposition_table.get(func) if any(map(is_dependent, leaves(args))) else None
        for attempt in (RULES.get(name), func.decompose, deeper):
            if attempt and (result := attempt(*args, **kwargs)) is not NotImplemented:
                return result
        return _opaque(func, args, kwargs)

    def _write(self, name: str, args: tuple, kwargs: dict[str, Any]) -> Traced | None:
        """An operator that writes to a tensor is its functional twin, and then a new node for that tensor."""
        if "out" in kwargs:
            target = kwargs.pop("out")
        elif name.endswith("_"):
            target, name = args[0], name.replace("__i", "__") if name.startswith("__i") else name[:-1]
        else:
            return None
        result = (RULES.get(name) or getattr(torch.ops.aten, name))(*args, **kwargs)
        target.write(as_type(result, target.dtype).node)  # type: ignore[attr-defined]
        return target

    def read(self, x: Any, convert: Callable[[Tensor], Any]) -> Any:
        """The values of a tensor, or stand-ins for those that depend on the ids. Verification judges the outcome."""
        with _disable_current_modes():
            if not x.node.dependent:
                return convert(x.compute())
            line = source_line()
            if x.dtype == torch.bool:
                self.decisions.asked += 1
                answer = self.decisions.branches.setdefault(line, x.node.origin.startswith("any "))
                return convert(torch.full(x.shape, answer))
            self.decisions.numbers.add(line)
            if x.ndim == 1 and not x.is_floating_point():
                self._segments = Segments(x, self.point.routed, self.point.length)
                return convert(self._segments.as_read())
            return convert(torch.full(x.shape, self.point.routed, dtype=x.dtype))

    def _nonzero(self, mask: Traced) -> Tensor:
        if not mask.node.dependent:
            return _found(mask, self.read(mask, lambda real: int(real.count_nonzero())))
        has_tokens = any(size % self.point.length == 0 or size == self.point.routed for size in mask.shape)
        if not self.decisions.per_token.setdefault(source_line(), has_tokens):
            return torch.ones_like(mask).nonzero()  # Such as the experts that any token chose: take them all.
        return _found(mask, self.point.routed)


def _found(mask: Traced, count: int) -> Traced:
    return Traced(Node(ops.nonzero, (mask.node,), (count, mask.ndim), torch.int64, ORIGIN.get()))


def _opaque(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    call = map_leaves((args, tuple(kwargs.items())), lambda leaf: leaf.node if isinstance(leaf, Traced) else leaf)
    blanks = map_leaves(call, lambda leaf: blank(leaf) if isinstance(leaf, Node) else leaf)
    results = on_meta(lambda args, keywords: func(*args, **dict(keywords)), blanks)

    def output(result: Tensor, index: int | None) -> Traced:
        return Traced(Node(ops.opaque, (func, *call, index), tuple(result.shape), result.dtype, ORIGIN.get()))

    if isinstance(results, Tensor):
        return output(results, None)
    return tuple(output(result, index) for index, result in enumerate(results))


class _Adoption(TorchFunctionMode):
    """What has to happen before torch's dispatcher sees a call."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        args, kwargs = self._recorder.adopt_all((args, kwargs or {}))
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            return self._recorder.read(args[0], lambda real: func(real, *args[1:], **kwargs))
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = (args[0], tuple(map(_never_skipped, index)), *args[2:])
        if func in _RESHAPING_IN_PLACE:
            x = args[0]
            x.data = result = getattr(x.clone(), func.__name__[:-1])(*args[1:], **kwargs)
            x.__dict__.update(result.__dict__)
            return x
        return func(*args, **kwargs)


_RESHAPING_IN_PLACE = (Tensor.unsqueeze_, Tensor.squeeze_, Tensor.transpose_, Tensor.t_)


def _never_skipped(index: Any) -> Any:
    """Torch skips `table[:n]` when n is the whole table, and the run at full context would differ from the others."""
    if (
        isinstance(index, slice)
        and index.stop is not None
        and (index.start is None or (type(index.start) is int and index.start == 0))
    ):
        return slice(_BEFORE_START, index.stop, index.step)
    return index
