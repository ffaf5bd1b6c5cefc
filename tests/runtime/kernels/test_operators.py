"""Each kernel against its own body, which a stock ONNX Runtime runs. `test_builds.py` repeats this on other builds."""

import os
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import helper

from kvport import kernels

# By its path, as importing the exporter would import torch, which is slow under a sanitizer or an emulator.
functions = runpy.run_path(str(Path(__file__).parents[3] / "exporter/kvport_exporter/onnx/kernel_bodies.py"))[
    "functions"
]
LIBRARY = os.environ.get("KERNELS_UNDER_TEST", str(kernels.LIBRARY))
NARROW = [ml_dtypes.bfloat16, np.float16]


@pytest.fixture(params=["best", "avx2"], autouse=True)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv(kernels.SWITCH, request.param)


def run(operator, feed, *, library=True, threads=2, in_place=False, **attributes):
    """16-bit inputs are weights, and the rest is fed."""
    weights = {name: x for name, x in feed.items() if x.dtype.itemsize == 2}
    feed = {name: x for name, x in feed.items() if name not in weights}
    outputs = {"y": np.dtype(np.float32)} | {f"new_{name}": feed[name].dtype for name in ("k", "v") if name in feed}
    graph = helper.make_graph(
        [helper.make_node(operator, [*feed, *weights], list(outputs), domain=kernels.DOMAIN, **attributes)],
        "test",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
            for n, x in feed.items()
        ],
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(dtype), None)
            for n, dtype in outputs.items()
        ],
        [
            helper.make_tensor(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape, x.tobytes(), raw=True)
            for n, x in weights.items()
        ],
    )
    opsets = [helper.make_opsetid(*pair) for pair in (("", 21), ("com.microsoft", 1), (kernels.DOMAIN, 1))]
    bodies = [] if library else functions([operator], 21)  # So a kernel that is not found is an error.
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=bodies)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.enable_cpu_mem_arena = False  # It would hide an overrun from the address sanitizer.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if library:
        options.register_custom_ops_library(LIBRARY)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for name in outputs:
        if in_place and name != "y":
            binding.bind_ortvalue_output(name, values[name.removeprefix("new_")])
        else:
            binding.bind_output(name)
    session.run_with_iobinding(binding)
    return [x.copy() for x in binding.copy_outputs_to_cpu()]


def normal(draw, *shape):
    return draw.standard_normal(shape, np.float32)


@pytest.mark.parametrize("dtype", NARROW)
def test_products(dtype):
    draw = np.random.default_rng(0)
    for rows in [*range(15), 25, 100]:
        depth, panels = draw.choice([1, 7, 64, 100, 512]), draw.integers(1, 6)
        feed = {"x": normal(draw, 1, rows, depth), "panels": normal(draw, panels, depth, kernels.PANEL).astype(dtype)}
        (found,), (expected,) = (
            run("MatMul16", feed, threads=int(draw.integers(1, 5))),
            run("MatMul16", feed, library=False),
        )
        np.testing.assert_allclose(found, expected, rtol=0, atol=3e-7 * depth)


@pytest.mark.parametrize("dtype", NARROW)
def test_every_16_bit_value_is_read_exactly(dtype):
    panels = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(-1, 1, kernels.PANEL)
    expected = panels.astype(np.float32).ravel()
    np.testing.assert_array_equal(run("MatMul16", {"x": np.ones(1, np.float32), "panels": panels})[0], expected)
    np.testing.assert_array_equal(run("Gather16", {"ids": np.arange(1 << 16), "panels": panels})[0][:, 0], expected)


@pytest.mark.parametrize("dtype", NARROW)
def test_lookups(dtype):
    draw = np.random.default_rng(1)
    feed = {"ids": draw.integers(96, size=(2, 40)), "panels": normal(draw, 3, 19, kernels.PANEL).astype(dtype)}
    np.testing.assert_array_equal(run("Gather16", feed)[0], run("Gather16", feed, library=False)[0])


def attention_case(draw, int8, pasts, length, spare=0):
    """Positions past a sequence's end hold NaN, as an unused slot may."""
    kv_heads, group = draw.integers(1, 4), draw.choice([1, 3, 4, 17])
    width, total, batch = draw.choice([16, 48, 64] if int8 else [8, 16, 40, 64, 128]), max(pasts) + length, len(pasts)
    cache = normal(draw, 2, batch, kv_heads, max(pasts) + spare, width)
    for sequence, past in enumerate(pasts):
        cache[:, sequence, :, past:] = 0 if int8 else np.nan
    keys, values = (cache * 30).clip(-127, 127).astype(np.int8) if int8 else cache
    feed = {"qkv": normal(draw, batch, length, kv_heads * (group + 2) * width), "k": keys, "v": values}
    feed |= {"last": np.array(pasts, np.int32) + np.int32(length - 1), "total": np.array(total, np.int32)}
    if int8:
        feed |= {name: draw.uniform(0.015, 0.04, (1, kv_heads, 1, width)).astype(np.float32) for name in ("ks", "vs")}
    if rotates := bool(width % 16 == 0 and draw.integers(3)):
        angles = normal(draw, total, draw.choice([8, width // 2]))
        feed |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    attributes = {"num_heads": int(kv_heads * group), "kv_num_heads": int(kv_heads), "do_rotary": int(rotates)}
    attributes |= {"scale": float(draw.choice([0.05, 0.3])), "softcap": float(draw.choice([0, 0, 2, 30]))}
    attributes["local_window_size"] = int(draw.choice([-1, -1, 1, 5, 130]))
    return "CachedAttentionInt8" if int8 else "CachedAttention", feed, attributes


PASSES = [([0], 1), ([0, 0], 9), ([0], 150), ([5], 1), ([127], 2), ([300], 4), ([200], 70), ([3, 400, 128], 1)]


@pytest.mark.parametrize("int8", [False, True], ids=["float32", "int8"])
@pytest.mark.parametrize(("pasts", "length"), PASSES, ids=str)
def test_attention(pasts, length, int8):
    draw = np.random.default_rng([*pasts, length])
    for in_place in (False, True, True):
        operator, feed, attributes = attention_case(draw, int8, pasts, length, spare=length + 3 if in_place else 0)
        found = run(operator, feed, in_place=in_place, threads=int(draw.integers(1, 5)), **attributes)
        expected = run(operator, feed, library=False, in_place=in_place, **attributes)
        assert [x.shape for x in found] == [x.shape for x in expected]
        # A key that lies between two codes may round either way.
        np.testing.assert_allclose(found[0], expected[0], rtol=0, atol=2e-2 if int8 else 3e-5)
        assert np.abs(found[0] - expected[0]).mean() < 1e-4
        for sequence, past in enumerate(pasts):
            for ours, theirs in zip(found[1:], expected[1:], strict=True):
                used = np.s_[sequence, :, : past + length]
                np.testing.assert_allclose(ours[used], theirs[used], rtol=0, atol=1 if int8 else 1e-6)


def test_a_row_does_not_depend_on_its_pass_or_on_the_threads():
    draw = np.random.default_rng(2)
    feed = {"x": normal(draw, 30, 512), "panels": normal(draw, 3, 512, kernels.PANEL).astype(NARROW[0])}
    np.testing.assert_array_equal(
        run("MatMul16", feed)[0][7:8], run("MatMul16", feed | {"x": feed["x"][7:8]}, threads=1)[0]
    )
    for _ in range(4):
        operator, feed, attributes = attention_case(draw, False, [0], 300)
        whole, keys, values = run(operator, feed, **attributes)
        step = {
            "qkv": feed["qkv"][:, 290:291],
            "k": keys,
            "v": values,
            "last": np.int32([290]),
            "total": np.array(291, np.int32),
        }
        np.testing.assert_array_equal(run(operator, feed | step, threads=3, **attributes)[0], whole[:, 290:291])


def test_nan_is_not_hidden():
    operator, feed, attributes = attention_case(np.random.default_rng(3), False, [200], 1)
    feed["k"][:, :, 3] = np.nan
    assert np.isnan(run(operator, feed, **attributes | {"local_window_size": -1})[0]).all()


@pytest.mark.parametrize(
    ("operator", "feed", "reason"),
    [
        ("MatMul16", {"x": np.ones((2, 5), np.float32), "panels": np.ones((1, 4, 32), np.float16)}, "as wide"),
        ("MatMul16", {"x": np.ones((2, 4), np.float32), "panels": np.ones((1, 4, 16), np.float16)}, "panels"),
        ("MatMul16", {"x": np.ones((2, 4), np.float32), "panels": np.ones((1, 4, 32), np.int8)}, "16 bits"),
        ("MatMul16", {"x": np.ones((1,) * 9, np.float32), "panels": np.ones((1, 1, 32), np.float16)}, "many axes"),
        ("Gather16", {"ids": np.array([32]), "panels": np.ones((1, 4, 32), np.float16)}, "out of range"),
        ("Gather16", {"ids": np.array([-1]), "panels": np.ones((1, 4, 32), np.float16)}, "out of range"),
    ],
)
def test_bad_products_are_refused(operator, feed, reason):
    with pytest.raises(RuntimeError, match=reason):
        run(operator, feed)


def test_damaged_attention_is_refused_or_stays_in_bounds():
    """Under the address sanitizer, this shows that no size or index reaches past a tensor."""
    draw, refused = np.random.default_rng(4), 0
    for _ in range(120):
        operator, feed, attributes = attention_case(draw, bool(draw.integers(2)), [6, 2], 1, spare=draw.integers(3))
        name = draw.choice([*feed, "num_heads", "kv_num_heads", "do_rotary", "local_window_size"])
        if name in attributes:
            attributes[name] = int(draw.choice([-2, 0, 1, 5, 1 << 40]))
        elif name in ("last", "total"):
            feed[name] = np.full_like(feed[name], draw.choice([-(1 << 31), -1, 0, 7, 9, 1000]))
        else:
            axis = draw.integers(feed[name].ndim)
            feed[name] = feed[name].take(range(feed[name].shape[axis] // 2), axis)
        try:
            shape = run(operator, feed, **attributes)[0].shape
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            assert "ONNXRuntimeError" in str(error) or "Error in execution" in str(error)
            refused += 1
        else:
            assert shape[:2] == feed["qkv"].shape[:2]
    assert 80 < refused < 120
