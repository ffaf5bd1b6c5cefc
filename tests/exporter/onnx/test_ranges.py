"""Each ONNX operator that lowering emits, against torch in float64, over the whole range of its inputs."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

from kvport_exporter.ir import ops
from kvport_exporter.ir.evaluate import Evaluation
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.layers import Norm
from kvport_exporter.ir.stateful import Argument, RecurrentLayer, Result
from kvport_exporter.onnx import layers
from kvport_exporter.onnx.builder import MICROSOFT, Builder, Target, onnx_type
from kvport_exporter.onnx.model import IR_VERSION, OPSET
from kvport_exporter.onnx.registry import lower_as

SIZES = torch.cat([torch.logspace(-30, 30, 241), torch.arange(0.25, 110, 0.25)])
FLOATS = torch.cat([SIZES, -SIZES, torch.tensor([0, torch.inf, -torch.inf])])
FEW = torch.tensor([1e-20, 1e-7, 0.1, 0.3, 0.5, 1, 2, 3, 6.2831855, 7, 1000.5, 16777216, 1e20])
FEW_FLOATS = torch.cat([FEW, -FEW, torch.tensor([0, torch.inf, -torch.inf])])
WHOLE = torch.tensor([1, 2, 3, 7, 255, 65537, 2**24 + 1, 2**31 - 1, 2**31 + 5, 2**32 + 3, 2**53 + 1, 2**62 + 1])
INTEGERS = torch.cat([WHOLE, -WHOLE, torch.tensor([0])])
SMALLEST = 1e-36  # Kernels may flush what lies near the subnormal numbers.


def both_ways(make, *values, standard_ops=False, lower=lower_as):
    """What ONNX Runtime gives for the node that `make` builds on these inputs, and what torch gives."""
    inputs = arguments_for(values)
    node = make(*inputs)
    given = {x: value for x, value in zip(inputs, values, strict=True) if x in walk(node)}
    found = run_lowered(make, *values, standard_ops=standard_ops, lower=lower)
    return found, Evaluation(node, {}, given, wide=True).finish().to(node.dtype)


def arguments_for(values):
    return [Argument(f"x{index}", tuple(value.shape), value.dtype) for index, value in enumerate(values)]


def run_lowered(make, *values, standard_ops=False, lower=lower_as):
    inputs = arguments_for(values)
    node, b = make(*inputs), Builder(Target(standard_ops=standard_ops))
    b.names |= {x: x.name for x in inputs}
    b.several("Identity", [lower(b, node)], ["y"])
    graph = helper.make_graph(
        b.nodes,
        "test",
        [helper.make_tensor_value_info(x.name, onnx_type(x.dtype), x.shape) for x in inputs],
        [helper.make_tensor_value_info("y", onnx_type(node.dtype), None)],
        [numpy_helper.from_array(make().numpy(), name) for name, make in b.initializers.items()],
    )
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(MICROSOFT, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    (found,) = session.run(None, {x.name: value.numpy() for x, value in zip(inputs, values, strict=True)})
    return torch.from_numpy(found)


def assert_agree(found, expected, *inputs, atol=SMALLEST, rtol=1e-5):
    """Where torch gives NaN, the model is broken anyway."""
    close = found == expected
    if expected.is_floating_point():
        close |= expected.isnan() | ((found - expected).abs() <= atol + rtol * expected.abs().nan_to_num(0, 0))
    wrong = [tensor.expand_as(close)[~close][:6].tolist() for tensor in (*inputs, found, expected)]
    assert close.all(), f"inputs, found and expected: {wrong}"


def pairs(values):
    return [grid.flatten() for grid in torch.meshgrid(values, values, indexing="ij")]


BINARY = "add sub mul div pow maximum minimum fmod remainder eq lt le gt ge".split()
UNARY = sorted({*ops.FLOAT_MATH, *ops.ARITHMETIC, *ops.COMPARISONS, "softplus"} - {*BINARY, "floor_divide"})
"""All the others, so that a new function is tested as soon as it is listed."""


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", UNARY)
def test_functions_keep_their_relative_precision(kind, dtype):
    x = FLOATS.to(dtype)
    assert_agree(*both_ways(lambda x: ops.Unary(kind, x), x), x)


@pytest.mark.parametrize("standard_ops", [False, True])
@pytest.mark.parametrize("kind", ops.ACTIVATIONS)
def test_activations(kind, standard_ops):
    """In float32, torch's own GELU loses its lower tail, to an error of 1e-7 times its input."""
    x = FLOATS[FLOATS.abs() < 1e12]
    assert_agree(*both_ways(lambda x: ops.Unary(kind, x), x, standard_ops=standard_ops), x, atol=2e-6)


@pytest.mark.parametrize("kind", BINARY)
def test_functions_of_two_floats(kind):
    a, b = pairs(FEW_FLOATS)
    assert_agree(*both_ways(lambda a, b: ops.Binary(kind, a, b), a, b), a, b)


def test_floor_division_of_floats():
    a, b = pairs(FEW_FLOATS[FEW_FLOATS.abs() < 1e19])
    assert_agree(*both_ways(lambda a, b: ops.Binary("floor_divide", a, b), a, b), a, b)


@pytest.mark.parametrize("kind", "add sub mul maximum minimum fmod remainder floor_divide eq lt le gt ge".split())
def test_functions_of_two_integers(kind):
    """Hashes of n-grams use all 64 bits, and wrap around."""
    a, b = pairs(INTEGERS)
    a, b = (a[b != 0], b[b != 0]) if kind in ("fmod", "remainder", "floor_divide") else (a, b)
    assert_agree(*both_ways(lambda a, b: ops.Binary(kind, a, b), a, b), a, b)


@pytest.mark.parametrize("kind", ["neg", "abs", "sign", "relu"])
def test_functions_of_one_integer(kind):
    assert_agree(*both_ways(lambda x: ops.Unary(kind, x), INTEGERS), INTEGERS)


def test_powers_of_integers():
    a, b = (
        grid.flatten()
        for grid in torch.meshgrid(torch.tensor([-3, -1, 1, 2, 3, 31]), torch.arange(-3, 13), indexing="ij")
    )
    assert_agree(*both_ways(lambda a, b: ops.Binary("pow", a, b), a, b), a, b)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("values", [FEW_FLOATS, INTEGERS], ids=["floats", "integers"])
@pytest.mark.parametrize("kind", "sum prod amax amin argmax argmin".split())
def test_reductions(kind, values, axis):
    x = torch.stack(pairs(values), axis)
    assert_agree(*both_ways(lambda x: ops.Reduce(x, axis, kind), x))


@pytest.mark.parametrize("kind", ["sum", "mean"])
@pytest.mark.parametrize("axis", [0, 1])
def test_long_sums(kind, axis):
    x = (torch.rand(4, 1 << 16, generator=torch.Generator().manual_seed(0)) + 0.1).movedim(1, axis).contiguous()
    assert_agree(*both_ways(lambda x: ops.Reduce(x, axis, kind), x))


def test_running_sums():
    x = torch.full((2, 1 << 17), 0.1)
    assert_agree(*both_ways(lambda x: ops.Cumsum(x, 1), x), rtol=1e-6)
    assert_agree(*both_ways(lambda x: ops.Cumsum(x, 0), WHOLE))


@pytest.mark.parametrize("offset", [0, -1e4, 1e6])
def test_softmax(offset):
    x = torch.cat([-torch.arange(0.0, 120), torch.tensor([-1e9, -torch.inf])]) + offset
    assert_agree(*both_ways(lambda x: ops.Softmax(x, 0), x), x)


@pytest.mark.parametrize("values", [FEW_FLOATS, INTEGERS], ids=["floats", "integers"])
@pytest.mark.parametrize("largest", [False, True])
def test_top_indices_with_ties(values, largest):
    assert_agree(*both_ways(lambda x: ops.TopIndices(x, 0, 40, largest), values.repeat(3)))


@pytest.mark.parametrize("to", [torch.bool, torch.int32, torch.int64, torch.float16], ids=str)
def test_casts(to):
    x = FLOATS[FLOATS.abs() < 6e4]
    assert_agree(*both_ways(lambda x: ops.Cast(x, to), x), x, rtol=0)


def test_where_keeps_what_it_does_not_choose_apart():
    a, b = pairs(torch.cat([FEW_FLOATS, torch.tensor([torch.nan])]))
    for condition in (a == a, a != a):
        assert_agree(*both_ways(ops.Where, condition, a, b), a, b)


@pytest.mark.parametrize(("size", "mean"), [(1e-12, 0), (1, 0), (1e12, 0), (1, 300)])
@pytest.mark.parametrize("way", ["standard", "kernel", "with residual"])
@pytest.mark.parametrize("centred", [False, True])
def test_norms(centred, way, size, mean):
    def make(x, zeros):
        return Norm(ops.Binary("add", x, zeros), ops.Constant(torch.ones(64)), None, 1e-30, centred)

    def with_residual(b, norm):
        layers.lower_residual_norm(b, norm)
        return b.names[norm]

    x = size * torch.tensor(np.random.default_rng(0).normal(mean, 1, (1, 8, 64)), dtype=torch.float32)
    lower = with_residual if way == "with residual" else lower_as
    assert_agree(*both_ways(make, x, torch.zeros_like(x), standard_ops=way == "standard", lower=lower), atol=1e-4)


@pytest.mark.parametrize(("kind", "gates"), [("gru", 3), ("lstm", 4), ("rnn_tanh", 1)])
@pytest.mark.parametrize(("length", "batch"), [(0, 2), (3, 0)])
def test_a_recurrent_layer_takes_an_empty_input(kind, gates, length, batch):
    weights = tuple(ops.Constant(torch.ones(shape)) for shape in [(4 * gates, 5), (4 * gates, 4), *[(4 * gates,)] * 2])
    starts = [torch.zeros(1, batch, 4) for _ in range(2 if kind == "lstm" else 1)]
    found = run_lowered(
        lambda x, *initial: Result(RecurrentLayer(x, kind, weights, initial), 0), torch.ones(length, batch, 5), *starts
    )
    assert found.shape == (length, batch, 4)
