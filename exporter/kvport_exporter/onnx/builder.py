"""An ONNX graph under construction."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx
import sympy
import torch
from onnx import helper
from torch import Tensor

from kvport.format.manifest import State
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.sizes import Shape, Size, is_symbolic

MICROSOFT = "com.microsoft"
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
    return onnx.TensorProto.BFLOAT16 if dtype == torch.bfloat16 else helper.np_dtype_to_tensor_dtype(NUMPY_TYPES[dtype])


@dataclass(frozen=True)
class Target:
    """What the file is for."""

    standard_ops: bool = False
    cuda: bool = False
    vocabulary: int | None = None
    """If given, the logits are for these ids and one more that is ruled out, whatever the width of the head."""


class Builder:
    """Equal requests share their result, so masks and shape arithmetic appear once however many layers use them."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, Callable[[], Tensor]] = {}
        """Each is made when it is written, so that one transposed copy exists at a time."""
        self.sizes: dict[str, int] = {}
        self.states: list[State] = []
        self.names: dict[Node, str] = {}
        self.matrices: set[Node] = set()
        """The constants that linear layers multiply by."""
        self.packed: dict[Node, str] = {}
        self.symbols: dict[Size, Callable[[], str]] = {}
        self._shared: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def op(self, kind: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
        key = (kind, inputs, repr(attributes))
        return self.once(key, lambda: self.several(kind, inputs, [None], domain, **attributes)[0])

    def several(
        self, kind: str, inputs: Any, outputs: list[str | None], domain: str = "", **attributes: Any
    ) -> list[str]:
        """An output given as None gets a name."""
        name = f"{kind}_{len(self.nodes)}"
        names = [f"{name}.{index}" if output is None else output for index, output in enumerate(outputs)]
        given = list(inputs)
        while given and not given[-1]:
            given.pop()
        self.nodes.append(helper.make_node(kind, given, names, name, domain=domain or None, **attributes))
        return names

    def stored(self, key: Hashable, nbytes: int, make: Callable[[], Tensor]) -> str:
        return self.once(("stored", key), lambda: self._store(f"w{len(self.initializers)}", nbytes, make))

    def part_of(self, packed: Node, part: str, nbytes: int, make: Callable[[], Tensor]) -> str:
        """The codes, scales and zeros of one matrix share a name."""
        return self._store(f"{self.packed.setdefault(packed, f'matrix{len(self.packed)}')}.{part}", nbytes, make)

    def _store(self, name: str, nbytes: int, make: Callable[[], Tensor]) -> str:
        self.initializers[name], self.sizes[name] = make, nbytes
        return name

    def literal(self, value: Any, dtype: torch.dtype = torch.int64) -> str:
        tensor = torch.tensor(value, dtype=dtype)
        return self.stored((repr(value), dtype), tensor.nbytes, lambda: tensor)

    def value(self, node: Node | None, dtype: torch.dtype | None = None) -> str:
        """The node's name, in the type asked for. An absent optional input has the empty name."""
        if node is None:
            return ""
        wanted = dtype or node.dtype
        if node.is_constant and wanted != torch.bfloat16:
            return self.stored(
                (node, wanted), node.value.numel() * wanted.itemsize, lambda: converted(node.value, wanted)
            )
        if node.is_constant:
            return self.cast(self.value(node, torch.float32), wanted)
        return self.names[node] if wanted == node.dtype else self.cast(self.names[node], wanted)

    def cast(self, name: str, dtype: torch.dtype) -> str:
        return self.op("Cast", name, to=onnx_type(dtype))

    def size(self, size: Size, dtype: torch.dtype = torch.int64) -> str:
        """As a vector of one number."""
        if not is_symbolic(size) or size.is_number:
            return self.literal([float(size) if dtype.is_floating_point else int(size)], dtype)
        if size.is_Symbol:
            if size not in self.symbols:
                raise Unsupported("a size follows the length by no formula that could be found")
            return self.symbols[size]() if dtype == torch.int64 else self.cast(self.symbols[size](), dtype)
        kind = {sympy.Add: "Add", sympy.Mul: "Mul", sympy.Pow: "Pow", sympy.log: "Log"}[size.func]
        result, *rest = (self.size(part, dtype) for part in size.args)
        for part in rest:
            result = self.op(kind, result, part)
        return result if rest else self.op(kind, result)

    def scalar(self, size: Size, dtype: torch.dtype = torch.int64) -> str:
        return self.op("Squeeze", self.size(size, dtype))

    def shape(self, shape: Shape) -> str:
        if not any(map(is_symbolic, shape)):
            return self.literal(list(shape))
        return self.op("Concat", *map(self.size, shape), axis=0)

    def dimension(self, name: str, axis: int) -> str:
        return self.op("Shape", name, start=axis, end=axis + 1)

    def reshape(self, name: str, shape: Shape) -> str:
        return self.op("Reshape", name, self.shape(shape), allowzero=1)

    def narrow(self, name: str, axis: int, start: Size, stop: Size, step: int = 1) -> str:
        return self.op("Slice", name, *map(self.size, (start, stop, axis, step)))

    def state(self, role: str, heads: int, width: int, dtype: torch.dtype) -> State:
        index = sum(state.input.endswith(role) for state in self.states)
        kind: Literal["float16", "float32"] = "float16" if dtype == torch.float16 else "float32"
        self.states.append(
            State(
                input=f"past_key_values.{index}.{role}",
                output=f"present.{index}.{role}",
                heads=heads,
                width=width,
                dtype=kind,
            )
        )
        return self.states[-1]


def converted(value: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask's huge finite number stays finite in float16, or a fully masked row would turn to NaN."""
    if dtype == torch.float16 and value.is_floating_point():
        limit = torch.finfo(dtype).max
        value = torch.where(value.isinf(), value, value.clamp(-limit, limit))
    return value.to(dtype)
