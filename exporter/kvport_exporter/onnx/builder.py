"""Builds an ONNX graph: its nodes, weights, states and shape arithmetic."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import sympy
import torch
from onnx import helper
from sympy.codegen.cfunctions import log2
from torch import Tensor

from kvport.format.manifest import State
from kvport.format.versions import is_available
from kvport.harness import runtime_version
from kvport_common.mapped import Widened
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir.layers import Conv, Experts, Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant, Matmul, Take
from kvport_exporter.ir.sizes import Shape, Size, is_symbolic
from kvport_exporter.ir.stateful import Attention
from kvport_exporter.onnx.limits import CPU, CUDA, CUDA_FLOAT32, KernelLimits

MICROSOFT = "com.microsoft"
END = 1 << 62
"""The stop of a slice that runs to the end of its axis."""
_SMALLEST_NARROWED, _VALUES_AT_ONCE = 1024, 1 << 18
NUMPY_TYPES = {
    dtype: np.dtype(str(dtype).removeprefix("torch."))
    for dtype in (
        torch.float64,
        torch.float32,
        torch.float16,
        torch.bool,
        torch.uint8,
        torch.int8,
        torch.int16,
        torch.int32,
        torch.int64,
    )
}


def onnx_type(dtype: torch.dtype) -> int:
    """Return ONNX's number for an element type."""
    return onnx.TensorProto.BFLOAT16 if dtype == torch.bfloat16 else helper.np_dtype_to_tensor_dtype(NUMPY_TYPES[dtype])


def tensor_type(dtype: torch.dtype, shape: list[int] | None = None) -> onnx.TypeProto:
    """Return the ONNX type of a tensor, by default of any shape."""
    return helper.make_tensor_type_proto(onnx_type(dtype), shape)


@dataclass(frozen=True)
class Target:
    """Describes where a file will run, which decides the operators and types that lowering may use."""

    standard_ops: bool = False
    cuda: bool = False
    float_on_cuda: bool = False
    """The file ships for CUDA in float32. Any other float32 file for CUDA is only verified, and ships in float16."""
    vocabulary: int | None = None
    """If given, the logits are for so many ids and one more that is never chosen, whatever the width of the head."""
    half: bool = False
    """Activations are float16. What does not depend on the ids stays float32 until it is used: float16 cannot count
    past 2,048."""
    portable: bool = False
    """The file is in a folder for onnxruntime-genai and transformers.js, whose ONNX Runtime may be older."""
    runtime: str = field(default_factory=runtime_version)
    """The release of ONNX Runtime that verifies the file, and so has to run it."""
    streams_weights: bool = False
    """Float matrices stay [out, in], for a file that is only verified. It is written without transposing them, and
    runs faster from its mapped pages."""
    rounds_weights: bool = False
    """Weights that 16 bits do not hold exactly are rounded to float16."""

    @property
    def limits(self) -> KernelLimits:
        """What the kernels of this target's provider accept."""
        return CUDA_FLOAT32 if self.float_on_cuda else CUDA if self.cuda else CPU

    @property
    def is_for_other_runtimes(self) -> bool:
        """Whether the file avoids recent kernels, `If` and optional inputs, which other runtimes may lack."""
        return self.standard_ops or self.portable

    @property
    def is_plain_cpu(self) -> bool:
        """Whether the file is for ONNX Runtime's CPU provider in float32, and so may call kvport's own kernels."""
        return not (self.is_for_other_runtimes or self.cuda or self.half)

    def has_kernel(self, operator: str, *attributes: str) -> bool:
        """Say whether to use ONNX Runtime's kernel for convolutions, linear attention or experts."""
        return not self.is_for_other_runtimes and is_available(self.runtime, operator, *attributes)


class Builder:
    """Collects the nodes and weights of an ONNX graph. Its methods take and return the names of values.

    Equal requests share their result, so masks and shape arithmetic appear once however many layers use them.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, Callable[[], Tensor]] = {}
        """Each is made when it is written, so that one transposed copy exists at a time."""
        self.sizes: dict[str, int] = {}
        """The bytes of each initializer."""
        self.states: list[State] = []
        self.names: dict[Node, Any] = {}
        """The name of each lowered node, or a list of names if it has several results."""
        self.matrices: set[Node] = set()
        """The constants that linear layers multiply by."""
        self.packed: dict[Constant, str] = {}
        """The name that the codes, scales and zero points of each packed matrix start with."""
        self.symbols: dict[Size, Callable[[], str]] = {}
        """For each symbolic size, a function that writes the nodes which compute it."""
        self.keeps_float32 = False
        """In a float16 file, only the operators that read weights compute in float16."""
        self.cuda_capability = 0
        self._shared: dict[Hashable, Any] = {}
        self._stored: dict[Hashable, str] = {}
        self._narrow_types: dict[Constant, torch.dtype | None] = {}
        self._made = 0

    def dtype(self, node: Node) -> torch.dtype:
        """Return the type that the node is computed in."""
        is_half = self.target.half and node.data_dependent and node.dtype == torch.float32
        return torch.float16 if is_half and (_reads_weights(node) or not self.keeps_float32) else node.dtype

    def require_cuda_capability(self, capability: int) -> None:
        """Record that a file for CUDA needs a card of at least this compute capability."""
        if self.target.cuda:
            self.cuda_capability = max(self.cuda_capability, capability)

    @contextmanager
    def body(self) -> Iterator[list[onnx.NodeProto]]:
        """Collect the nodes of a subgraph. They may use the values made so far, and later nodes may not use theirs."""
        outer = self.nodes, self._shared
        self.nodes, self._shared = [], dict(self._shared)
        try:
            yield self.nodes
        finally:
            self.nodes, self._shared = outer

    def branch(
        self,
        condition: str,
        then: Callable[[], str],
        otherwise: Callable[[], str],
        result: onnx.TypeProto,
        output: str | None = None,
    ) -> str:
        """Add an `If`. Each function writes one branch, and returns a value of the type `result` that it made there."""

        def subgraph(write: Callable[[], str]) -> onnx.GraphProto:
            with self.body() as nodes:
                name = write()
            return helper.make_graph(nodes, self.new_name("branch"), [], [helper.make_value_info(name, result)])

        return self.several("If", [condition], [output], then_branch=subgraph(then), else_branch=subgraph(otherwise))[0]

    def new_name(self, kind: str) -> str:
        """Return a name that nothing in the graph has yet."""
        self._made += 1
        return f"{kind}_{self._made - 1}"

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Call `make` on the first request with this key, and return its result on every request."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def op(self, kind: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
        """Add a node with one output, unless an equal one exists."""
        key = (domain, kind, inputs, repr(attributes))
        return self.once(key, lambda: self.several(kind, inputs, [None], domain, **attributes)[0])

    def several(
        self, kind: str, inputs: Any, outputs: list[str | None], domain: str = "", **attributes: Any
    ) -> list[str]:
        """Add a node, and return its outputs. One given as None gets a name, and an attribute of None is left out."""
        name = self.new_name(kind)
        names = [f"{name}.{index}" if output is None else output for index, output in enumerate(outputs)]
        given = list(inputs)
        while given and not given[-1]:
            given.pop()
        self.nodes.append(helper.make_node(kind, given, names, name, domain=domain or None, **attributes))
        return names

    def stored(self, key: Hashable, nbytes: int, make: Callable[[], Tensor]) -> str:
        """Store the tensor that `make` returns as an initializer, once for each key."""
        if key not in self._stored:
            self._stored[key] = self._store(f"w{len(self.initializers)}", nbytes, make)
        return self._stored[key]

    def part_of(self, packed: Constant, part: str, nbytes: int, make: Callable[[], Tensor]) -> str:
        """Store the codes, scales or zero points of a packed matrix, under a name that the three share."""
        return self._store(f"{self.packed.setdefault(packed, f'matrix{len(self.packed)}')}.{part}", nbytes, make)

    def _store(self, name: str, nbytes: int, make: Callable[[], Tensor]) -> str:
        self.initializers[name], self.sizes[name] = make, nbytes
        return name

    def narrow_type(self, weight: Constant) -> torch.dtype | None:
        """Return the 16-bit type that a float32 weight is stored in, if any. Arithmetic on it stays float32."""
        if weight not in self._narrow_types:
            is_candidate = (
                self.target.is_plain_cpu and weight.dtype == torch.float32 and isinstance(weight.value, Tensor)
            )
            is_large = is_candidate and weight.value.numel() >= _SMALLEST_NARROWED
            self._narrow_types[weight] = _narrow_type(weight.value, self.target.rounds_weights) if is_large else None
        return self._narrow_types[weight]

    def weight(self, node: Node, dtype: torch.dtype, arrange: Callable[[Tensor], Tensor] | None = None) -> str:
        """Store a weight for a stock operator, laid out by `arrange`. One stored in 16 bits is widened at load."""
        if not isinstance(node, Constant):
            return self.value(node, dtype)
        stored = (self.narrow_type(node) if dtype == torch.float32 else None) or dtype

        def make() -> Tensor:
            return (arrange or torch.as_tensor)(converted(node.value, stored))

        name = self.stored((node, stored, arrange), node.value.numel() * stored.itemsize, make)
        return name if stored == dtype else self.cast(name, dtype)

    def literal(self, value: Any, dtype: torch.dtype = torch.int64) -> str:
        """Store a number or a list of numbers."""
        tensor = torch.tensor(value, dtype=dtype)
        return self.stored((repr(value), dtype), tensor.nbytes, lambda: tensor)

    def value(self, node: Node | None, dtype: torch.dtype | None = None) -> str:
        """Return the node's value, in `dtype` if that is given. An absent optional input has the empty name."""
        if node is None:
            return ""
        wanted = dtype or (node.dtype if self.keeps_float32 else self.dtype(node))
        if isinstance(node, Constant) and wanted != torch.bfloat16:
            return self.stored(
                (node, wanted, None), node.value.numel() * wanted.itemsize, lambda: converted(node.value, wanted)
            )
        if isinstance(node, Constant):
            return self.cast(self.value(node, torch.float32), wanted)
        return self.names[node] if wanted == self.dtype(node) else self.cast(self.names[node], wanted)

    def cast(self, name: str, dtype: torch.dtype) -> str:
        """Convert a value to another type."""
        return self.op("Cast", name, to=onnx_type(dtype))

    def size(self, size: Size, dtype: torch.dtype = torch.int64) -> str:
        """Compute a size, which may be a formula of symbols, as a vector of one number."""
        if not is_symbolic(size) or size.is_number:
            return self.literal([float(size) if dtype.is_floating_point else int(size)], dtype)
        if size.is_Symbol:
            if size not in self.symbols:
                raise Unsupported("a tensor is sized by a count before the count is known")
            return self.symbols[size]() if dtype == torch.int64 else self.cast(self.symbols[size](), dtype)
        is_whole = size.func in (sympy.Add, sympy.Mul, sympy.Min, sympy.Max) and all(x.is_integer for x in size.args)
        is_whole |= size.is_Pow and size.exp.is_Integer and size.exp > 0 and bool(size.base.is_integer)
        if dtype == torch.int64 and not is_whole:
            return self.cast(self.op("Round", self.size(size, torch.float64)), dtype)
        if size.func in (sympy.floor, sympy.ceiling):
            fraction = self.op("Div", *(self.size(part, dtype) for part in size.args[0].as_numer_denom()))
            return self.op("Floor" if size.func is sympy.floor else "Ceil", fraction)
        if size.func is log2:  # Rounded, so that a power of two gives a whole number.
            bits = self.op("Round", self.size(sympy.log(size.args[0]) * (2**30 / math.log(2)), dtype))
            return self.op("Div", bits, self.size(2**30, dtype))
        kind = size.func.__name__.title()
        result, *rest = (self.size(part, dtype) for part in size.args)
        for part in rest:
            result = self.op(kind, result, part)
        return result if rest else self.op(kind, result)

    def scalar(self, size: Size, dtype: torch.dtype = torch.int64) -> str:
        """Compute a size as a tensor with no axes."""
        return self.op("Squeeze", self.size(size, dtype))

    def shape(self, shape: Shape) -> str:
        """Compute a shape as a vector."""
        if not any(map(is_symbolic, shape)):
            return self.literal(list(shape))
        return self.op("Concat", *map(self.size, shape), axis=0)

    def dimension(self, name: str, axis: int) -> str:
        """Read the size of one axis of a value, as a vector of one number."""
        return self.op("Shape", name, start=axis, end=axis + 1)

    def on_host(self, name: str, bound: Size) -> str:
        """Clamp an integer input to a size of the pass, so that a GPU provider leaves arithmetic on it to the CPU.

        ONNX Runtime does so only for values that depend on a shape. Others it would compute on the GPU and copy back.
        """
        return self.op("Min", name, self.size(bound))

    def reshape(self, name: str, shape: Shape) -> str:
        """Give a value another shape, whose sizes may be symbolic."""
        return self.op("Reshape", name, self.shape(shape), allowzero=1)

    def narrow(self, name: str, axis: int, start: Size, stop: Size, step: int = 1) -> str:
        """Slice a value along one axis."""
        return self.op("Slice", name, *map(self.size, (start, stop, axis, step)))

    def growing_state(
        self, role: str, heads: int, width: int, dtype: torch.dtype, node: Node, capacity: int | None = None
    ) -> State:
        """Declare a state with an entry for each position. With a `capacity`, its operator drops the oldest ones."""
        index = sum(state.input.endswith(role) for state in self.states)
        past = "past" if role == "input" else "past_key_values"
        names = {"input": f"{past}.{index}.{role}", "output": f"present.{index}.{role}"}
        if capacity:
            return self._declare(node, dtype, **names, kind="window", shape=(heads, capacity, width), in_place=True)
        return self._declare(node, dtype, **names, heads=heads, width=width)

    def fixed_state(self, kind: str, shape: Shape, dtype: torch.dtype, node: Node, in_place: bool = False) -> State:
        """Declare a state of the `kind` window or recurrent, which has this shape for each sequence."""
        name = f"{sum(state.kind == kind for state in self.states)}.{'conv' if kind == 'window' else kind}"
        names = {"input": f"past.{name}", "output": f"present.{name}"}
        return self._declare(node, dtype, **names, kind=kind, shape=shape, in_place=in_place)

    def _declare(self, node: Node, dtype: torch.dtype, **facts: Any) -> State:
        line = node.origin.rpartition(" at ")[2] or None
        self.states.append(State.model_validate({**facts, "dtype": str(dtype).removeprefix("torch."), "origin": line}))
        return self.states[-1]


def _reads_weights(node: Node) -> bool:
    has_constant = isinstance(node, Take | Matmul) and any(isinstance(x, Constant) for x in node.inputs)
    return has_constant or isinstance(node, Linear | Conv | Attention | Experts)


def _narrow_type(weight: Tensor, rounds: bool) -> torch.dtype | None:
    """Find a 16-bit type that holds the weight exactly. With `rounds`, float16 need only hold its range."""
    if isinstance(weight, Widened) and weight.stored.itemsize == 2:
        return weight.stored.dtype
    parts = weight.split(max(_VALUES_AT_ONCE // weight[0].numel(), 1))
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(part.to(dtype).float(), part) for part in parts):
            return dtype
    return torch.float16 if rounds and all(part.half().isfinite().all() for part in parts) else None


def converted(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a constant. A mask's huge number stays finite in float16, or a fully masked row would turn to NaN."""
    if isinstance(value, Widened) and value.stored.dtype == dtype:
        return value.stored
    if dtype == torch.float16 and value.is_floating_point():
        limit = torch.finfo(dtype).max
        value = torch.where(value.isinf(), value, value.clamp(-limit, limit))
    return value.to(dtype)
