"""Lowers linear layers, embeddings, convolutions and norms."""

from functools import partial

import torch
from onnx import helper
from torch import Tensor
from torch.nn import functional

from kvport.format.logits_to_keep import LOGITS_TO_KEEP
from kvport.kernels import DOMAIN, PANEL, instruction_set
from kvport_exporter.ir.layers import Conv, KeepLast, Linear, Norm
from kvport_exporter.ir.ops import Binary, Constant, InputIds, Take, before_layouts
from kvport_exporter.ir.packed import Packed
from kvport_exporter.ir.sizes import KEPT, LENGTH
from kvport_exporter.onnx.builder import END, MICROSOFT, Builder, converted, tensor_type
from kvport_exporter.onnx.registry import lowers

INT8_KERNEL = 4  # MatMulNBits' accuracy_level that rounds activations to 8 bits.
OPTIONAL_COUNT = helper.make_optional_type_proto(tensor_type(torch.int64, [1]))


@lowers(Linear)
def _linear(b: Builder, node: Linear) -> str:
    weight, bias, dtype = node.weight, node.bias, b.dtype(node)
    name, packed = b.value(node.x, dtype), weight.value
    if isinstance(packed, Packed) and _runs_packed(b, packed):
        rows, width = packed.shape
        inputs = name, *stored_packed(b, weight, dtype), "", b.value(bias, dtype)
        level = INT8_KERNEL if b.target.limits.rounds_activations and not packed.exact_activations else 0
        attributes = {"K": width, "N": rows, "bits": packed.bits, "block_size": packed.block, "accuracy_level": level}
        return b.op("MatMulNBits", *inputs, domain=MICROSOFT, **attributes)
    if narrow := _panel_type(b, weight):
        product, rows = b.op("MatMul16", name, _stored_panels(b, weight, narrow), domain=DOMAIN), weight.shape[0]
        product = b.narrow(product, node.rank - 1, 0, rows) if rows % PANEL else product
    elif b.target.streams_weights and not isinstance(packed, Packed):
        product = _weights_first(b, node, name, b.value(weight, dtype))
    else:
        product = b.op("MatMul", name, _stored_transposed(b, weight, dtype))
    return product if bias is None else b.op("Add", product, b.value(bias, dtype))


def _panel_type(b: Builder, weight: Constant) -> torch.dtype | None:
    """Return the 16-bit type in which kvport's own kernel reads this matrix, if it does.

    Without the kernel, ONNX Runtime would widen it in memory, which a file that streams its weights has to avoid.
    """
    is_worthwhile = weight in b.matrices and weight.shape[0] >= PANEL
    return b.narrow_type(weight) if is_worthwhile and (instruction_set() or not b.target.streams_weights) else None


def _stored_panels(b: Builder, weight: Constant, dtype: torch.dtype) -> str:
    """Store a matrix [out, in] as the kernel reads it, with rows of zeros to fill the last panel."""
    (rows, columns), padding = weight.shape, -weight.shape[0] % PANEL

    def make() -> Tensor:
        matrix = converted(weight.value, dtype)
        return (functional.pad(matrix, (0, 0, 0, padding)) if padding else matrix).unflatten(0, (-1, PANEL)).mT

    return b.stored((weight, "panels"), (rows + padding) * columns * dtype.itemsize, make)


def _runs_packed(b: Builder, packed: Packed) -> bool:
    """Return whether MatMulNBits multiplies by this matrix. Otherwise ONNX Runtime dequantizes it once, at load.

    On a CPU, 8 bits with float activations have no kernel, and the matrix would be dequantized in every pass.
    """
    is_slow = packed.bits == 8 and packed.exact_activations and not b.target.cuda
    return not b.target.standard_ops and (b.target.streams_weights or not is_slow)


def _weights_first(b: Builder, node: Linear, x: str, weight: str) -> str:
    """Multiply as (W xᵀ)ᵀ. The kernel rearranges its second operand in every pass, so that is the small one."""
    columns = b.op("Flatten", b.op("Transpose", x, perm=[node.rank - 1, *range(node.rank - 1)]))
    shape = b.op("Concat", b.op("Shape", x, end=-1), b.size(node.shape[-1]), axis=0)
    return b.op("Reshape", b.op("Transpose", b.op("MatMul", weight, columns)), shape, allowzero=1)


@lowers(Take)
def _take(b: Builder, node: Take) -> str:
    x, axis, index, dtype = node.x, node.axis, node.indices, b.dtype(node)
    if isinstance(x, Constant) and (narrow := _panel_type(b, x)):
        if axis == 0 and isinstance(before_layouts(index), InputIds):
            return b.op("Gather16", b.value(index), _stored_panels(b, x, narrow), domain=DOMAIN)
        return _narrow_rows(b, node, x, narrow)
    if isinstance(x, Constant) and x not in b.matrices and node.data_dependent and (narrow := b.narrow_type(x)):
        return _narrow_rows(b, node, x, narrow)
    is_transposed = x in b.matrices and not b.target.streams_weights
    if not isinstance(x, Constant) or not (is_transposed or isinstance(x.value, Packed)):
        return b.op("Gather", b.value(x, dtype), b.value(index), axis=axis)
    if isinstance(x.value, Packed) and not b.target.standard_ops:
        return _packed_rows(b, node, x)
    # A tied embedding reads the columns of the matrix that the head multiplies by.
    # One Transpose of more axes would do, but before a float16 MatMul it crashes ONNX Runtime's optimizer.
    columns = b.op(
        "Gather", _stored_transposed(b, x, dtype), b.op("Reshape", b.value(index), b.size(-1)), axis=1 - axis
    )
    sizes = b.op("Shape", b.value(index)), b.size(x.shape[1 - axis])
    shape = b.op("Concat", *(sizes if axis == 0 else sizes[::-1]), axis=0)
    return b.op("Reshape", b.op("Transpose", columns), shape, allowzero=1)


def _narrow_rows(b: Builder, node: Take, table: Constant, dtype: torch.dtype) -> str:
    """Look up in a table that is stored in 16 bits, and widen only what is found."""
    return b.cast(b.op("Gather", b.weight(table, dtype), b.value(node.indices), axis=node.axis), node.dtype)


def _packed_rows(b: Builder, node: Take, table: Constant) -> str:
    """Look up in a packed table, and dequantize only what is found."""
    packed, index, dtype = table.value, node.indices, b.dtype(node)
    codes, scales, zeros = stored_packed(b, table, dtype)
    gather = partial(b.op, "GatherBlockQuantized", domain=MICROSOFT, bits=packed.bits, block_size=packed.block)
    if zeros:  # Those of a row are packed together, so it has to be one axis.
        rows = gather(b.reshape(codes, (len(packed.codes), -1)), b.value(index), scales, zeros, quantize_axis=1)
    else:  # ONNX Runtime would copy the codes twice on every load to reshape them.
        blocks = gather(codes, b.value(index), b.op("Unsqueeze", scales, b.size(2)), quantize_axis=2)
        rows = b.op("Reshape", blocks, b.literal([0] * index.rank + [packed.codes.shape[1]]))
    return rows if packed.width == packed.codes.shape[1] else b.narrow(rows, index.rank, 0, packed.width)


def _stored_transposed(b: Builder, weight: Constant, dtype: torch.dtype) -> str:
    if isinstance(weight.value, Packed):
        return _dequantized(b, weight, dtype)
    return b.weight(weight, dtype, torch.t)


def stored_packed(b: Builder, weight: Constant, dtype: torch.dtype, experts: int = 0) -> tuple[str, str, str]:
    """Store a packed matrix, and return its codes, scales and zero points. With `experts`, that axis is in front."""
    packed: Packed = weight.value
    blocks = _by_expert(packed.codes, experts) if experts else packed.codes.unflatten(1, (-1, packed.block))
    codes = b.part_of(weight, "codes", blocks.numel() * packed.bits // 8, lambda: _pack(blocks, packed.bits))
    scales = _stored_scales(b, weight, dtype, experts)
    if packed.zeros is None:
        return codes, scales, ""
    zeros = _by_expert(packed.zeros, experts)
    return codes, scales, b.part_of(weight, "zeros", zeros.numel(), lambda: _pack(zeros, packed.bits))


def _by_expert(rows: Tensor, experts: int) -> Tensor:
    return rows.unflatten(0, (experts, -1)) if experts else rows


def _stored_scales(b: Builder, weight: Constant, dtype: torch.dtype, experts: int = 0) -> str:
    """Store scales as float16 where that loses nothing. They are widened once, when the file is loaded."""
    scales = _by_expert(weight.value.scales, experts)
    stored = torch.float16 if torch.equal(scales.half().float(), scales) else dtype
    name = b.part_of(weight, "scales", scales.numel() * stored.itemsize, lambda: scales.to(stored))
    return name if stored == dtype else b.cast(name, dtype)


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Pack 4-bit codes two to a byte, the first in the low half."""
    if bits == 8:
        return codes
    even = functional.pad(codes, (0, codes.shape[-1] % 2))
    return even[..., 0::2] | even[..., 1::2] << 4


def _dequantized(b: Builder, weight: Constant, dtype: torch.dtype) -> str:
    """Dequantize a matrix in standard operators, from a byte for each code. ONNX Runtime folds them at load.

    It would turn DequantizeLinear into its own kernel, which rounds the activations unasked.
    """
    packed: Packed = weight.value
    codes = b.part_of(weight, "codes", packed.codes.numel(), lambda: packed.codes.unflatten(1, (-1, packed.block)))
    zeros = b.part_of(weight, "zeros", packed.scales.numel(), lambda: packed.zero_points)
    zero, scale = (
        b.op("Unsqueeze", name, b.size(2)) for name in (b.cast(zeros, dtype), _stored_scales(b, weight, dtype))
    )
    rows = b.reshape(b.op("Mul", b.op("Sub", b.cast(codes, dtype), zero), scale), tuple(packed.codes.shape))
    return b.op("Transpose", b.narrow(rows, 1, 0, packed.width), perm=[1, 0])


@lowers(Conv)
def _conv(b: Builder, node: Conv) -> str:
    inputs = b.value(node.x, b.dtype(node)), b.weight(node.weight, b.dtype(node))
    return b.op("Conv", *inputs, strides=node.stride, pads=node.padding * 2, dilations=node.dilation, group=node.groups)


@lowers(KeepLast)
def _keep_last(b: Builder, node: KeepLast) -> str:
    keep = b.once(LOGITS_TO_KEEP, partial(_logits_to_keep, b))
    start = b.op("Neg", keep)  # 0 keeps all.
    if node.earlier:
        start = b.op("Sub", start, b.op("Mul", b.op("Sign", keep), b.size(node.earlier)))
    name = b.op("Slice", b.value(node.x), start, b.size(END), b.size(1))
    if not node.earlier:
        b.symbols.setdefault(KEPT, lambda: b.dimension(name, 1))
    return name


def _logits_to_keep(b: Builder) -> str:
    """Read the input `logits_to_keep`. Where it is optional and left out, all new positions are kept."""
    if b.target.is_for_other_runtimes:
        return b.on_host(LOGITS_TO_KEEP, LENGTH)
    given = b.op("OptionalHasElement", LOGITS_TO_KEEP)
    default = b.op("Optional", b.size(LENGTH))  # Being a shape, it also keeps the result on the host.
    chosen = b.branch(
        given, partial(b.op, "Identity", LOGITS_TO_KEEP), partial(b.op, "Identity", default), OPTIONAL_COUNT
    )
    return b.op("OptionalGetElement", chosen)


@lowers(Norm)
def _norm(b: Builder, node: Norm) -> str:
    if node in b.names:
        return b.names[node]
    x, bias, epsilon, dtype = node.x, node.bias, node.epsilon, b.dtype(node)
    name, scale = b.value(x, dtype), b.value(node.weight, dtype)
    if node.centred:
        return b.op("LayerNormalization", name, scale, b.value(bias, dtype), axis=-1, epsilon=epsilon)
    if not b.target.standard_ops:
        return b.op("SimplifiedLayerNormalization", name, scale, axis=-1, epsilon=epsilon, stash_type=1)
    wide = b.value(x, torch.float32)  # Squares overflow float16.
    mean = b.op("Add", b.op("ReduceMean", b.op("Mul", wide, wide), b.size(-1)), b.literal(epsilon, torch.float32))
    normal = b.op("Div", wide, b.op("Sqrt", mean))
    return b.op("Mul", normal if dtype == torch.float32 else b.cast(normal, dtype), scale)


def adds_residual(norm: Norm) -> bool:
    """Say whether the norm's input is a residual sum that can be computed by the same operator."""
    total = norm.x
    is_sum = isinstance(total, Binary) and total.kind == "add" and not total.unbound
    return is_sum and total.rank == 3 and all(x.shape == total.shape for x in total.inputs)


def lower_residual_norm(b: Builder, norm: Norm) -> str:
    """Lower a residual sum and its norm as one operator. Record the name of the norm, and return that of the sum."""
    kind = "SkipLayerNormalization" if norm.centred else "SkipSimplifiedLayerNormalization"
    inputs = [b.value(x, b.dtype(norm)) for x in (*norm.x.inputs, norm.weight, norm.bias)]
    b.names[norm], _, _, name = b.several(kind, inputs, [None, "", "", None], MICROSOFT, epsilon=norm.epsilon)
    return name
